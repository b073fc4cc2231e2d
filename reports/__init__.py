"""Records in, Markdown and plots out. Nothing here imports torch."""
