"""Count a model's parameters, its operations and the bytes that it moves."""
