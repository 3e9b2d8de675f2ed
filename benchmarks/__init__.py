"""Speed against fair baselines, measured side by side. Run `python -m benchmarks`."""
