"""Pictures, videos and their labels, as arrays."""
