"""Records joined, named and compared, and their figures as text."""
