"""The example's fine-tuning, written for the transformers Trainer: rival_program.py READER CHECKPOINT KEYS...

READER is `indexed`, for random access through our reader, or `streamed`, for the webdataset library.
"""

import io
import json
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification, Trainer, TrainerCallback, TrainingArguments

from data_tools.reader import Dataset
from ds_train.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from ds_train.recipe.loading import load_recipe
from ds_train.zero.ds_config import PRESETS

_MEAN, _STD = np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)


def example(encoded: bytes, label: int, size: int) -> dict[str, Any]:
    """Make one training example with the same crop as examples/classify.py, but with Pillow."""
    image = Image.open(io.BytesIO(encoded)).convert("RGB")
    side = min(image.size)
    left, top = (random.randint(0, length - side) for length in image.size)
    crop = image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    pixels = (np.asarray(crop, np.float32) / 255 - _MEAN) / _STD
    return {"pixel_values": torch.from_numpy(pixels).permute(2, 0, 1), "labels": label}


class Indexed(torch.utils.data.Dataset[Any]):
    """Reads the shards by random access, through our reader."""

    def __init__(self, shards: Dataset, size: int) -> None:
        self.shards = shards
        self.size = size

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, row: int) -> dict[str, Any]:
        sample = self.shards[row]
        return example(sample.read(sample.frames)[0], sample.fields["label"], self.size)


class Streamed(torch.utils.data.IterableDataset[Any]):
    """Reads the shards as a stream, with the webdataset library."""

    def __init__(self, shards: Dataset, size: int) -> None:
        self.shards = shards
        self.size = size

    def __iter__(self) -> Iterator[dict[str, Any]]:
        import webdataset

        paths = [str(self.shards.files.path(index)) for index in range(len(self.shards.manifest.shards))]
        # The Trainer deals a stream out to the ranks itself.
        for members in webdataset.WebDataset(paths, shardshuffle=False, nodesplitter=None).shuffle(1000):
            fields = json.loads(members["json"])
            fields |= fields.get("annotations", [{}])[0]
            yield example(members[self.shards[0].frames[0]], fields["label"], self.size)


class Announcer(TrainerCallback):
    """Prints each step as ds-train does, so that one parser times both."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            print(f"step {state.global_step}/{state.max_steps}", flush=True)


def train(reader: str, checkpoint: str, source: str, *keys: str) -> None:
    """Fine-tune with the Trainer, on a ds-train recipe's settings. A `checkpoint` of `-` starts anew."""
    recipe: Any = load_recipe(source, keys)
    shards = Dataset(recipe.data.train["train"].path)
    optim = recipe.optim
    left_to_it = (
        "train_micro_batch_size_per_gpu",
        "train_batch_size",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    arguments = TrainingArguments(
        str(recipe.run.dir),
        max_steps=recipe.train.steps,
        per_device_train_batch_size=recipe.train.micro_batch,
        gradient_accumulation_steps=recipe.train.accumulation(torch.distributed.get_world_size()),
        learning_rate=optim.lr,
        weight_decay=optim.weight_decay,
        max_grad_norm=optim.clip,
        warmup_steps=optim.warmup,
        optim="adamw_torch_fused",
        save_steps=recipe.checkpoint.every,
        logging_steps=recipe.log.every,
        report_to=["tensorboard"],
        disable_tqdm=True,
        dataloader_num_workers=recipe.data.workers,
        use_cpu=not torch.cuda.is_available(),
        deepspeed=json.loads(PRESETS[recipe.deepspeed].read_text()) | dict.fromkeys(left_to_it, "auto"),
    )
    classes = len(shards.manifest.attributes["classes"])
    model = AutoModelForImageClassification.from_pretrained(recipe.model, num_labels=classes)
    data = {"indexed": Indexed, "streamed": Streamed}[reader](shards, recipe.size)
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Announcer()])
    trainer.train(resume_from_checkpoint=None if checkpoint == "-" else checkpoint)
    assert trainer.is_deepspeed_enabled and trainer.deepspeed.dp_world_size == arguments.world_size


def as_rival(program: Callable[[], object]) -> None:
    """Run a Trainer's program on this rank, set up as ours would be."""
    from ds_train.distributed.ranks import Ranks
    from ds_train.zero.internals import prepare_deepspeed

    with Ranks.join() as ranks:  # The same threads as ours, and no more compiling.
        prepare_deepspeed(ranks.device)
        sys.modules["deepspeed"].ops.__compatible_ops__.setdefault("deepspeed_shm_comm", False)
        program()


if __name__ == "__main__":
    as_rival(lambda: train(*sys.argv[2:]))
