"""The article's synthetic tasks, which show what each approach and each sampler can see."""
