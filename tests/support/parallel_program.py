"""Saves a pipeline-parallel, an expert-parallel and a tensor-parallel checkpoint, on two ranks."""

import gc
import os
import sys
from pathlib import Path

import torch
from torch import nn


def pipeline():
    return deepspeed.pipe.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2), {}


def expert():
    return nn.Sequential(nn.Linear(4, 4), MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)), {}


def tensor():
    grid = PipelineParallelGrid(PipeModelDataParallelTopology(num_pp=1, num_mp=2, num_dp=1))
    return nn.Linear(4, 2), {"mpu": grid}


if __name__ == "__main__":
    has_gpu = torch.cuda.is_available()
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if has_gpu else "cpu")
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology

    gc.freeze()
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed("nccl" if has_gpu else "gloo")
    # Experts come first, because the other two leave their process grid in DeepSpeed's globals.
    for build in (expert, pipeline, tensor):
        model, options = build()
        config = {"train_micro_batch_size_per_gpu": 1}
        engine = deepspeed.initialize(
            model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config, **options
        )[0]
        engine.save_checkpoint(Path(sys.argv[-1]) / build.__name__)
