"""Read and write tensor files a chunk at a time, without torch."""
