"""Ranks, the launcher and the DeepSpeed engine."""
