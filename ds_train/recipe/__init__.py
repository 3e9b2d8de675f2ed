"""Load a recipe, and find its task."""
