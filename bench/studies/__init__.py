"""The study of each command, put together from the stages in `runs/` and in the other folders of `bench/`."""
