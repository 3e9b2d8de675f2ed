"""Where datasets are kept: local folders, object stores and web servers."""
