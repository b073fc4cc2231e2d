"""Compare the working tree with a git revision."""
