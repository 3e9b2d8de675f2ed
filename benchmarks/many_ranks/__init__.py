"""Count what the ranks of a very large job ask of shared storage and of rank 0.

Two real processes run `ds-train train`, with DeepSpeed, as rank 0 and as a rank in the middle of a job of
thousands. The second stands for all but rank 0: its answers count that many times, and its checkpoint files
are linked under their names. Weights and gradients are not exchanged, so the losses mean nothing, but the
requests are a real job's.
"""
