"""DeepSpeed presets and built-in recipes, installed as package data."""
