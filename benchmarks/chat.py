"""The chat task against the Trainer and TRL, with SmolLM2-135M on a file of questions and answers."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.chat_program import LENGTH, MODEL
from benchmarks.costs import with_peak_bytes
from benchmarks.launcher import BIN, under_deepspeed
from data_tools.reader import Dataset
from ds_train.engines.chat import data
from ds_train.engines.chat.engine import ChatEngine
from ds_train.engines.chat.model import ChatModel
from ds_train.engines.chat.templates import Encoded
from ds_train.modeling.assets import write_assets
from ds_train.modeling.blocks import find_blocks, recompute_blocks
from ds_train.recipe.loading import load_recipe

_RIVALS = {
    "trl": "TRL's SFTTrainer, packing",
    "grouped": "Trainer, grouped by length",
    "padded": "Trainer, padded",
}


def measure(folder: Path, conversations: Path | None, device: torch.device) -> Iterator[str]:
    """Compare speed and memory. `conversations` is JSON Lines of `question` and `answer`, as GSM8K is."""
    if conversations is None:
        yield "\nThe chat benchmark needs --conversations FILE."
        return
    subprocess.run(
        [BIN / "ds-shard", "pack", "chat", conversations, folder / "data"], check=True, capture_output=True
    )
    ours = _rate("ours", conversations, folder)
    yield f"\n| Target tokens/s, {LENGTH:,} tokens a step | Ours | Rival | Ratio |\n|---|---|---|---|"
    for side, name in _RIVALS.items():
        if side != "trl" or importlib.util.find_spec("trl"):
            theirs = _rate(side, conversations, folder)
            yield f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}× |"

    row, fill = _packed_row(folder)
    yield f"\nRows of 2,048 tokens are {fill:.1%} full."
    yield "\n| Peak activations of such a row, GB | Ours | transformers | Share |\n|---|---|---|---|"
    for recomputes in (True, False):
        ours, theirs = (
            _peak_bytes(row, device, is_ours=is_ours, recomputes=recomputes) for is_ours in (True, False)
        )
        name = "Both recompute" if recomputes else "Neither recomputes"
        yield f"| {name} | {ours / 1e9:.2f} | {theirs / 1e9:.2f} | {ours / theirs:.2f} |"


def _rate(side: str, conversations: Path, folder: Path) -> float:
    out = folder / f"{side}.txt"
    command = under_deepspeed(1, "benchmarks.chat_program", side, conversations, folder / "data", out)
    result = subprocess.run(["env", "THP_MEM_ALLOC_ENABLE=1", *command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return float(out.read_text())


def _packed_row(folder: Path) -> tuple[list[Encoded], float]:
    """Return the conversations of one packed row, and the share of all rows that is filled."""
    recipe = load_recipe("chat/full")
    dataset = Dataset(folder / "data")
    write_assets(ChatEngine, recipe, [dataset], folder / "assets")
    engine = ChatEngine(recipe, folder / "assets")  # type: ignore[arg-type]
    engine.start_training([dataset])
    (packs,) = engine._packs.values()
    conversations = [engine._encode(sample) for sample in dataset.samples(range(len(dataset)))]
    fill = sum(len(conversation.tokens) for conversation in conversations) / (2048 * len(packs.leaders))
    return [conversations[row] for row in packs.rows_with(packs.leaders[len(packs.leaders) // 2])], fill


def _peak_bytes(row: list[Encoded], device: torch.device, *, is_ours: bool, recomputes: bool) -> int:
    """Measure a forward and backward pass, besides the weights and their accumulated gradients."""
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL), dtype=torch.float32).to(
        device
    )
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    batch = data.end_to_end(row)
    tokens = batch["inputs"]["input_ids"].to(device)
    if is_ours:
        recompute_blocks(find_blocks(model) if recomputes else [])
        scorer = ChatModel(model, chunk_logits=True)
        inputs = batch["inputs"] | {
            "input_ids": tokens,
            "position_ids": batch["inputs"]["position_ids"].to(device),
        }
        targets = [batch[name].to(device) for name in ("positions", "labels")]
        return with_peak_bytes(lambda: scorer(inputs, *targets)[0].backward(), device)[1]
    if recomputes:
        model.gradient_checkpointing_enable()
    is_target = torch.from_numpy(np.concatenate([conversation.is_target for conversation in row])).to(device)
    labels = tokens.masked_fill(~is_target, -100)
    return with_peak_bytes(lambda: model(tokens, labels=labels, use_cache=False).loss.backward(), device)[1]
