"""One file for each kind of report."""
