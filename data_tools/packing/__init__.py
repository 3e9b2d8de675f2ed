"""From a source to a finished dataset. `writer.py` leads through the rest."""
