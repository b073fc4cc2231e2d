"""Cases, what is measured about them, and how that is stored. Nothing here imports torch."""
