"""Synthetic tasks, which show what each approach and each sampler can see."""
