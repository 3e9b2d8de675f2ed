"""Read and write DeepSpeed's native checkpoints, from any program, without DeepSpeed.

`reader.py` presents one as whole tensors, and `writer.py` lays those out for another stage or world size.
A "master" is the fp32 copy of a parameter that the optimizer updates, and a "shard" is one rank's part of
the optimizer's state.
"""
