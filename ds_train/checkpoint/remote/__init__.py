"""Checkpoints in a remote store: a run's copy there, and downloading any model from a URL."""
