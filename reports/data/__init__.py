"""Records grouped, joined, and turned into cells."""
