"""A run's folder: its state, its lock and its records."""
