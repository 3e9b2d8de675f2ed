"""Turn a source into a finished dataset. Start at `writer.py`, which calls the rest in order."""
