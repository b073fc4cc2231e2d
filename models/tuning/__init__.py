"""Rewrite a network for fast inference, with the same outputs."""
