"""Live streams: timing them frame by frame, counting how many keep up, and shipping their exports."""
