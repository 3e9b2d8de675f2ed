"""Where a run reports: metrics.jsonl, the terminal, TensorBoard and wandb. Start with `metrics_logger`."""
