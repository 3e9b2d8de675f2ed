"""Build a task's model, and give it its first weights."""
