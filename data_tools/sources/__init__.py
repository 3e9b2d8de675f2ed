"""Input layouts that `ds-shard pack` reads."""
