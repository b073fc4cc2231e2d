"""Models that are not in the registry: other libraries' and the user's own."""
