"""DeepSpeed training for large vision and multimodal models: the same run on any hardware."""
