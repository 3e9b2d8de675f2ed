"""What an optimizer step, an evaluation and a save do."""
