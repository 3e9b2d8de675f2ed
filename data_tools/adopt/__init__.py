"""WebDataset tars that other tools wrote."""
