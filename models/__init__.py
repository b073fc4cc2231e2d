"""The registry and the networks in it."""
