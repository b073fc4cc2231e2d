"""The memory and the time of a case on GPUs that are not here, from its shapes alone."""
