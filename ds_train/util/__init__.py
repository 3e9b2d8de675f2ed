"""Seeds, units, names and messages."""
