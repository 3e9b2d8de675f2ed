"""Pack data into WebDataset shards and read it back by offset. Nothing here imports torch."""
