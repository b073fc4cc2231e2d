"""The machine and the process that a measurement runs in."""
