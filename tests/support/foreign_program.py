"""Somebody else's DeepSpeed program. It uses nothing of ds-train's, and also runs on older releases.

Each case trains, saves, records what the checkpoint must hold, and trains on. A case with "load" starts
from a checkpoint with DeepSpeed's own loader. Every rank has the same batch, so world size changes nothing.
"""

import enum
import gc
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Mood(enum.Enum):
    CALM = 1


class Notes(list):
    author = None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 5).requires_grad_(False)
        self.first_norm = nn.LayerNorm(5)
        self.mixer = nn.Linear(5, 5)
        self.again = self.mixer
        self.second_norm = nn.LayerNorm(5)
        self.widen = nn.Linear(5, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(0.9))
        self.register_buffer("offset", torch.randn(7))
        self.register_buffer("calls", torch.tensor(2**40))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.embed(tokens)
        hidden = self.first_norm(self.frozen(hidden + self.offset.to(hidden.dtype)))
        hidden = self.second_norm(self.again(self.mixer(hidden).tanh()))
        return nn.functional.cross_entropy(
            (self.head(self.widen(hidden)) * self.gain).float(), tokens.roll(1)
        )


def config_of(case):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": case["stage"], **case.get("zero", {})},
        "fp16": {"enabled": case["precision"] == "fp16", "initial_scale_power": 4, "loss_scale_window": 2},
        "bf16": {"enabled": case["precision"] == "bf16"},
        "gradient_clipping": 0.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        **case.get("config", {}),
    }


def start(case):
    torch.manual_seed(1 if "load" in case else 0)
    model = Model()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0, "lr": 2e-4},
    ]
    kinds = {
        "adamw": lambda: torch.optim.AdamW(groups, lr=1e-2),
        "sgd": lambda: torch.optim.SGD(groups, lr=1e-2, momentum=0.9),
        "fused": lambda: deepspeed.ops.adam.FusedAdam(groups, lr=1e-2),
    }
    optimizer = kinds[case.get("optimizer", "adamw")]()
    name_of = {weight: name for name, weight in model.named_parameters()}
    names = [[name_of[weight] for weight in group["params"]] for group in groups]
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config_of(case))[0], names


def train(engine, steps):
    for step in steps:
        tokens = torch.randint(11, (16,), generator=torch.Generator().manual_seed(step))
        engine.backward(engine(tokens.to(engine.device)) * 1)
        engine.step()


def state_of(engine, case):
    """Master weights by DeepSpeed's own accessors, and everything else from the model."""
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        state = {name: tensor.clone() for name, tensor in engine.module.state_dict().items()}
    optimizer = engine.optimizer
    for name, weight in engine.module.named_parameters(remove_duplicate=False):
        if case["precision"] == "fp32" or not weight.requires_grad:
            continue
        if not hasattr(optimizer, "fp16_groups") or case["stage"]:
            state[name] = deepspeed.utils.safe_get_full_fp32_param(weight)
            continue
        for at, group in enumerate(optimizer.fp16_groups):
            if hasattr(optimizer, "fp32_groups"):
                masters = optimizer.fp32_groups[at]
            else:
                masters = optimizer.fp32_groups_flat[at].split([one.numel() for one in group])
            for member, master in zip(group, masters, strict=True):
                if member is weight:
                    state[name] = master.view(weight.shape)
    return {name: tensor.detach().cpu().clone() for name, tensor in state.items()}


def run(case, folder):
    (engine, names), record = start(case), {}
    if "load" in case:
        _, client = engine.load_checkpoint(case["load"])
        if "notes" in client:
            notes = client["notes"]
            record["client"] = [
                list(notes),
                notes.author,
                client["moods"][Mood.CALM],
                client["array"].tolist(),
            ]
    else:
        train(engine, range(3))
        notes = Notes(["a", "b"])
        notes.author = "a program"
        client = {
            "notes": notes,
            "moods": {Mood.CALM: 3},
            "array": np.arange(3),
        }
        if case.get("named"):
            client["parameter_names"] = names
        engine.save_checkpoint(str(folder), client_state=client, **case.get("save", {}))
    optimizer = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
    record |= {"saved": state_of(engine, case), "saved_scale": getattr(optimizer, "cur_scale", None)}
    train(engine, range(3, 6))
    record["later"] = state_of(engine, case)
    if engine.global_rank == 0:
        folder.mkdir(exist_ok=True)
        torch.save(record, folder / "record.pt")
    engine.destroy()
    gc.freeze()


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    has_gpu = torch.cuda.is_available()
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if has_gpu else "cpu")
    import deepspeed

    if not has_gpu:
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("nccl" if has_gpu else "gloo")
    plan = Path(sys.argv[-1])
    for case_name, one_case in json.loads(plan.read_text()).items():
        print("case", case_name, file=sys.stderr)
        run(one_case, plan.parent / case_name)
