"""Checkpoints as they are stored, and the work of `ds-ckpt`. Nothing here needs torch.

`store.py` publishes and prunes a run's checkpoints, `saved.py` finds the model that a path means, and `zero/`
reads and writes ZeRO's layouts. A live job saves and resumes through `ds_train/training/`.
"""
