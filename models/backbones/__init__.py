"""Image networks that the approaches build on."""
