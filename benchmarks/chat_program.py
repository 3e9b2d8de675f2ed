"""One side of the chat benchmark, on this rank: chat_program.py SIDE CONVERSATIONS DATASET OUT

SIDE is `ours`, `padded`, `grouped` or `trl`. Each tokenises beforehand, takes one step to warm up, and
writes to OUT how many target tokens a second it then trains on.
"""

import json
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.rival_program import as_rival
from ds_train.data.loader import training_batches
from ds_train.distributed.ranks import Ranks
from ds_train.engines.chat.engine import ChatEngine
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from ds_train.trainer import Trainer
from ds_train.training.resume import begin
from ds_train.zero.ds_config import PRESETS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = torch.cuda.is_available()
LENGTH = 2048 if ON_GPU else 1024
STEPS = 21 if ON_GPU else 4
# A GSM8K conversation has about so many tokens, so that padded steps are as large as packed ones.
_MEAN_LENGTH = 205


def ours(dataset: str, out: Path) -> float:
    """Train `chat/full` on packed rows."""
    keys = [
        f"data.train={dataset}",
        f"run.dir={out.with_suffix('')}",
        f"max_length={LENGTH}",
        "deepspeed=zero1",
    ]
    keys += ["train.global_batch=1", "data.workers=0", f"precision={'bf16' if ON_GPU else 'fp32'}"]
    with Ranks.join() as ranks:
        run = Run(load_recipe("chat/full", keys))
        with closing(Trainer(run, begin(run, ChatEngine, ranks), ChatEngine, ranks)) as trainer:
            first, *steps = training_batches(trainer.engine, trainer.mixture, range(1, STEPS + 1), ranks)
            trainer.take_steps([first])
            began = _now()
            trainer.take_steps(steps)
            return sum(batch.counts["answer"] for step in steps for batch in step) / (_now() - began)


def rival(side: str, conversations: Path, out: Path) -> float:
    """Train with the Trainer on padded batches, or with TRL's SFTTrainer and its packing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [_tokenized(tokenizer, json.loads(line)) for line in conversations.read_text().splitlines()]
    automatic = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping"), "auto"
    )
    settings = {
        "output_dir": str(out.with_suffix("")),
        "max_steps": STEPS,
        "learning_rate": 2e-5,
        "optim": "adamw_torch_fused",
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "deepspeed": json.loads(PRESETS["zero1"].read_text()) | automatic | {"bf16": {"enabled": "auto"}},
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    if side == "trl":
        import datasets
        import trl

        arguments = trl.SFTConfig(**settings, per_device_train_batch_size=1, max_length=LENGTH, packing=True)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(rows))
    else:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                **settings,
                per_device_train_batch_size=LENGTH // _MEAN_LENGTH,
                train_sampling_strategy="group_by_length" if side == "grouped" else "random",
            ),
            train_dataset=rows,
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        )
    return _time_steps(trainer)


def _tokenized(tokenizer: Any, problem: dict[str, str]) -> dict[str, list[int]]:
    messages = [
        {"role": "user", "content": problem["question"]},
        {"role": "assistant", "content": problem["answer"]},
    ]
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    tokens = tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}


def _time_steps(trainer: Any) -> float:
    targets = []
    ends = []
    step = trainer.training_step

    def counting_step(model: Any, inputs: dict[str, Any], *others: Any) -> Any:
        targets.append(int((inputs["labels"] != -100).sum()))
        return step(model, inputs, *others)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(_now())

    trainer.training_step = counting_step
    trainer.add_callback(Clock())
    trainer.train()
    return sum(targets[1:]) / (ends[-1] - ends[0])


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def main(side: str, conversations: str, dataset: str, out: str) -> None:
    """Run one side, and write its rate."""
    file = Path(out)
    if side == "ours":
        file.write_text(str(ours(dataset, file)))
    else:
        as_rival(lambda: file.write_text(str(rival(side, Path(conversations), file))))


if __name__ == "__main__":
    main(*sys.argv[2:])
