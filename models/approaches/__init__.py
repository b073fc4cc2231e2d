"""Ways of modelling time. Every module here is imported and registers itself."""
