"""From what was asked for to cases."""
