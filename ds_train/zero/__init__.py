"""A model under DeepSpeed. Nothing outside this folder imports DeepSpeed.

Start with `engine`, which also says where gradients are scaled, averaged and clipped. `passes` runs the
forward and backward passes, `optimizer` is AdamW, and `internals` has every use of DeepSpeed's private names.
"""
