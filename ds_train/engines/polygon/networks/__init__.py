"""The decoder that writes corners, and the scorer that joins them."""
