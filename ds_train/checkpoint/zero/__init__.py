"""DeepSpeed's native checkpoints, from any program, without DeepSpeed."""
