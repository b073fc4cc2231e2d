"""Take cases through stages to a journal."""
