"""A causal language model that stops at its first forward pass, as a ds-train task and for the Trainer.

As a program, it is the Trainer's side: startup_task.py MODEL OUT DEEPSPEED_JSON
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from data_tools.reader import Sample
from ds_train import pretrained
from ds_train.config import Recipe
from ds_train.task import Batch, Context, Engine, Origins, Outcome, WeightFile

READY = "at the first step"


def _announce_and_wait(*_: Any) -> None:
    print(READY, os.getpid(), flush=True)
    time.sleep(3600)


class StartupRecipe(Recipe):
    model: str


class StartupEngine(Engine[StartupRecipe]):
    @classmethod
    def write_assets(cls, recipe: StartupRecipe, origins: Origins, folder: Path) -> None:
        pretrained.write_config("model", recipe.model, folder)

    def build_model(self) -> torch.nn.Module:
        return pretrained.blank_model(AutoModelForCausalLM, self.assets)

    def pretrained(self) -> list[WeightFile]:
        return [pretrained.weights_for(AutoModelForCausalLM, "model", self.recipe.model, self.assets)]

    def prepare(self, sample: Sample, rng: np.random.Generator, context: Context) -> Any:
        return torch.tensor(rng.integers(0, 1000, 16))

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        return {"tokens": torch.stack(examples)}

    def weights(self, context: Context) -> dict[str, float]:
        return {"next": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"next": len(batch["tokens"])}

    def losses(self, model: Callable[..., Any], batch: Batch) -> Outcome:
        tokens = batch["tokens"]
        if not tokens.is_meta:  # FLOPs are counted on the meta device.
            _announce_and_wait()
        return Outcome({"next": model(tokens, labels=tokens).loss * len(tokens)})


RECIPE, ENGINE = StartupRecipe, StartupEngine


def start_trainer(model_folder: str, out: str, deepspeed_json: str) -> None:
    from transformers import Trainer, TrainingArguments

    sys.modules["deepspeed"].init_distributed(torch.distributed.get_backend())
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size"), "auto")
    # The arguments come first, so that `from_pretrained` partitions the model as it loads.
    arguments = TrainingArguments(
        out,
        max_steps=10,
        per_device_train_batch_size=1,
        optim="adamw_torch_fused",
        report_to=[],
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        deepspeed=json.loads(Path(deepspeed_json).read_text()) | automatic,
    )
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    model.register_forward_pre_hook(_announce_and_wait, prepend=True)
    tokens = torch.arange(16)
    Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64).train()


if __name__ == "__main__":
    from benchmarks.rival_program import as_rival

    as_rival(lambda: start_trainer(*sys.argv[2:]))
