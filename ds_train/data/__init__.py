"""From shards to micro-batches: order, mixture, loader and transforms."""
