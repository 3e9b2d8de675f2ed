"""A model under DeepSpeed. Nothing outside this folder imports DeepSpeed."""
