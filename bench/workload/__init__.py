"""A case's built module with its inputs."""
