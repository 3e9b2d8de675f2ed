"""Ways to look inside a dataset."""
