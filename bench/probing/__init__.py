"""Find a network's sensitivity to the order of frames, its causality and its receptive field, by running it."""
