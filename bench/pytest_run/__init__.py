"""Benchmarks under pytest: timing a call for the fixture, and reading what pytest-benchmark saves."""
