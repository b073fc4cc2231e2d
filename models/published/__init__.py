"""Published architectures. Every module here is imported and registers itself."""
