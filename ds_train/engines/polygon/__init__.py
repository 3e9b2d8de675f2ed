"""Building polygons from aerial images (after Pix2Poly, arXiv 2412.07899)."""
