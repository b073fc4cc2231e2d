"""Parameters, operations and bytes."""
