"""Video-language models: the time of each part, and of the tokens after the first."""
