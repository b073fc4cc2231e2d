"""The study of each command, put together from the pipeline's stages and those of the other folders."""
