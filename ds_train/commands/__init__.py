"""The command lines of ds-train and ds-ckpt."""
