"""The transformers Trainer under DeepSpeed: trainer_program.py FOLDER. It trains at stages 2 and 3."""

import gc
import os
import sys
from pathlib import Path

import torch


def train(folder, stage):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = {
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": "auto"},
        **dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping"), "auto"),
    }
    arguments = TrainingArguments(
        folder,
        max_steps=2,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        optim="adamw_torch",
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        deepspeed=config,
        report_to=[],
    )
    model = GPT2LMHeadModel(GPT2Config(vocab_size=53, n_positions=8, n_embd=18, n_layer=2, n_head=2))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(53, (16, 8))]
    Trainer(model, arguments, train_dataset=rows).train()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    gc.freeze()  # DeepSpeed collects garbage many times as it starts.
    from accelerate.state import AcceleratorState

    for zero_stage in (2, 3):
        train(Path(sys.argv[-1]) / str(zero_stage), zero_stage)
        AcceleratorState._reset_state(reset_partial_state=True)  # It would keep the first configuration.
