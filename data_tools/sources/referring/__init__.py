"""Datasets in which a sentence refers to one object of a picture or video."""
