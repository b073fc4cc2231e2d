"""Order, causality and receptive field, found by running a network."""
