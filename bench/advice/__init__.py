"""Try fixes on a recording of a call, and offer those that make it faster without changing its output."""
