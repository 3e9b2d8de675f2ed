"""Referring video object segmentation (after SOC, arXiv 2305.17011)."""
