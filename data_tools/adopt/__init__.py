"""Read WebDataset tars that other tools wrote, and index them without copying."""
