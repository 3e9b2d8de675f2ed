"""What the built-in tasks share, and your own may use."""
