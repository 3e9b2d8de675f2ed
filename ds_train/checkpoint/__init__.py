"""Save, resume, read and export checkpoints."""
