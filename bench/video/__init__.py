"""Real video files: decoding, sampling and preparing their frames."""
