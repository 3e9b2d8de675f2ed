"""The dataset format: its manifest, its index and its records."""
