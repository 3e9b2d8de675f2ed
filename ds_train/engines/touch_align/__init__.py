"""One encoder for many touch sensors, aligned with vision and text."""
