"""Tensors that stay on disk until they are read, and their file formats. Needs no torch."""
