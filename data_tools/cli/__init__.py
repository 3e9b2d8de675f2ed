"""The command line of ds-shard."""
