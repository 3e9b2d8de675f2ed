"""The commands that look inside a dataset: `info`, `verify`, `preview` and `unpack`."""
