"""Read datasets in which a sentence refers to one object of an image or video."""
