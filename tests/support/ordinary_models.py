"""Small models that each use one thing from ordinary PyTorch, and a task that trains any of them."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from data_tools.errors import BadSample
from ds_train.config import Recipe
from ds_train.task import Engine, Outcome, Pairs

MODELS = {}


class Net(nn.Module):
    """Maps [batch, 4, 7] to the same shape. Subclasses add layers in `build`, and use them in `middle`."""

    def __init_subclass__(cls):
        MODELS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(7, 7)
        self.build()
        self.last = nn.Linear(7, 7)

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh()))

    def build(self):
        self.inner = nn.Identity()

    def middle(self, x):
        return self.inner(x)

    @staticmethod
    def predict(model, x):
        """What the task's `losses` does with the model."""
        return model(x)


def stack(make_layer):
    return nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), make_layer(), nn.Tanh()) for _ in range(2)))


class Plain(Net):
    pass


class Norms(Net):
    def build(self):
        self.inner = stack(lambda: nn.BatchNorm1d(4, momentum=0.3))
        self.cumulative = nn.BatchNorm1d(4, momentum=None)
        self.instance = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
        self.synced = nn.SyncBatchNorm(4) if torch.distributed.is_initialized() else nn.BatchNorm1d(4)
        self.frozen = nn.BatchNorm1d(4).eval()

    def middle(self, x):
        x = self.inner(x) + self.cumulative(x) + self.cumulative(x.square())
        return self.instance(x) + self.instance(x.sin()) + self.synced(x) + self.frozen(x)


class OwnTrain(Net):
    def build(self):
        self.inner = nn.BatchNorm1d(4)

    def train(self, mode=True):
        super().train(mode)
        self.inner.eval()
        return self


class WhollyEvaluating(Net):
    def __init__(self):
        super().__init__()
        self.inner = nn.BatchNorm1d(4)
        self.eval()


class Spectral(Net):
    def build(self):
        self.inner = nn.Sequential(
            nn.Sequential(parametrizations.spectral_norm(nn.Linear(7, 7)), nn.Tanh()),
            nn.Sequential(nn.utils.spectral_norm(nn.Linear(7, 7)), nn.Tanh()),
        )


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(7))

    def forward(self, x):
        if self.training:
            self.mean = 0.7 * self.mean + 0.3 * x.detach().mean((0, 1))
        return x - self.mean


class OwnAverage(Net):
    def build(self):
        self.inner = stack(Centre)


class Parametrised(Net):
    def build(self):
        self.inner = nn.Sequential(
            parametrizations.weight_norm(nn.Linear(7, 7)),
            nn.utils.weight_norm(nn.Linear(7, 7)),
            parametrizations.orthogonal(nn.Linear(7, 7), use_trivialization=False),
        )


@dataclass(frozen=True, slots=True)
class Boxed:
    values: list


class Boxing(nn.Module):
    def __init__(self, box):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(7, 7))
        self.box = box

    def forward(self, x):
        return self.box(values=[(x @ self.matrix).tanh() @ self.matrix])


class Assorted(Net):
    """Plain tensors, recurrence, channels_last, custom outputs, borrowed weights and an unused layer."""

    def build(self):
        self.future = torch.ones(4, 4).triu(1).bool()
        self.register_buffer("table", torch.linspace(-1, 1, 49).view(7, 7))
        self.lstm = nn.LSTM(7, 7, batch_first=True)
        self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.slotted = Boxing(Boxed)
        self.spaced = Boxing(SimpleNamespace)
        self.uncalled = nn.Linear(7, 7)
        self.pooler = nn.Linear(7, 7)
        self.gains = nn.ParameterList(torch.ones(7) for _ in range(2))

    def middle(self, x):
        x = (x @ self.table @ x.mT).masked_fill(self.future, -1e4).softmax(-1) @ x
        self.lstm.flatten_parameters()
        x = x + self.lstm(x)[0]
        x = x + self.conv(x.view(-1, 2, 2, 7)).permute(0, 2, 3, 1).view(x.shape)
        x = x + self.slotted(x).values[0] + self.spaced(x).values[0]
        return functional.linear(x * self.gains[0], self.uncalled.weight) * self.gains[1]

    def forward(self, x):
        return Boxed([super().forward(x)])

    @staticmethod
    def predict(model, x):
        return model(x).values[0]


class SelfAttention(nn.Module):
    """In evaluation, torch picks these layers' kernels by more than their inputs' values and shapes."""

    def __init__(self):
        super().__init__()
        self.widen = nn.Linear(7, 64)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)
        self.narrow = nn.Linear(64, 7, bias=False)

    def forward(self, x):
        x = self.widen(x)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.narrow(x.contiguous().transpose(0, 1)).transpose(0, 1)


class FastPaths(Net):
    def build(self):
        self.inner = stack(SelfAttention)


class CalledTwice(Net):
    @staticmethod
    def predict(model, x):
        return model(x) + model(x.flip(1))


class Counting(Net):
    def build(self):
        super().build()
        self.state = {"calls": 0}

    def middle(self, x):
        self.state["calls"] += self.training
        return x * (1 + 0.1 * self.state["calls"])

    def get_extra_state(self):
        return dict(self.state)

    def set_extra_state(self, state):
        self.state = dict(state)


class Experts(Net):
    """Each micro-batch takes one expert by chance, so a step leaves most of them without a gradient."""

    def build(self):
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(4)) for _ in range(4))

    def middle(self, x):
        return self.experts[int(torch.randint(4, ())) if self.training else 0](x)


class ByStep(Experts):
    """All micro-batches of a step take the same expert."""

    def forward(self, x, step):
        return self.last(self.experts[step % 3](self.first(x)))


class LateExperts(Experts):
    """Micro-batches agree until the third step."""

    def forward(self, x, step):
        return self.last(self.experts[int(torch.randint(4, ())) if step >= 3 else 0](self.first(x)))


class SometimesShifted(Net):
    def build(self):
        self.shift = nn.Parameter(torch.ones(7))

    def middle(self, x):
        return x + self.shift if torch.rand(()) < 0.5 else x


class MaxNorm(Net):
    def build(self):
        self.table = nn.Embedding(4, 7, max_norm=0.3)

    def middle(self, x):
        return x + self.table(torch.arange(4, device=x.device))


class Clamped(Net):
    def middle(self, x):
        self.last.bias.data.clamp_(-9, 9)
        return x


class Converted(Net):
    def middle(self, x):
        return self.last.float()(x.float())


class SparseGradient(Net):
    def build(self):
        self.table = nn.Parameter(torch.ones(4, 7))

    def middle(self, x):
        return x + functional.embedding(torch.arange(4, device=x.device), self.table, sparse=True)


class Penalised(Net):
    @staticmethod
    def predict(model, x):
        return model(x) * model.last.weight.square().sum()


class OrdinaryRecipe(Recipe):
    net: str
    contrastive: bool = False
    clamps_in_absorb: bool = False
    infinite_step: int = 0
    undecodable: tuple[int, ...] = ()


class OrdinaryEngine(Engine):
    def build_model(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return MODELS[self.recipe.net]()

    def initialize(self, name, tensor, generator):
        tensor.normal_(0, 0.4, generator=generator)

    def prepare(self, sample, rng, context):
        if sample.row in self.recipe.undecodable:
            raise BadSample("made to fail")
        return np.random.default_rng(sample.row).normal(size=(4, 7))

    def collate(self, examples, rng, context):
        step = round(context.progress * self.recipe.train.steps) + 1 if context.training else 0
        return {"x": torch.tensor(np.stack(examples), dtype=torch.float32), "step": step}

    def weights(self, context):
        return {"error": 1.0}

    def counts(self, batch):
        return {"error": len(batch["x"])}

    def negatives_span_step(self, context):
        return self.recipe.contrastive

    def predict_batch(self, model, batch):
        kind = MODELS[self.recipe.net]
        takes_step = kind in (ByStep, LateExperts)
        return (model(batch["x"], batch["step"]) if takes_step else kind.predict(model, batch["x"])).float()

    def losses(self, model, batch):
        predicted = self.predict_batch(model, batch)
        if self.recipe.contrastive:
            first, second = (functional.normalize(one.flatten(1)) for one in (predicted, batch["x"]))
            return Outcome({}, pairs={"error": Pairs(first, second, first.new_tensor(3.0))})
        total = (predicted - batch["x"]).square().mean((1, 2)).sum()
        is_poisoned = batch["step"] and batch["step"] == self.recipe.infinite_step
        statistics = {"total": total} if self.recipe.clamps_in_absorb else {}
        return Outcome({"error": total * torch.inf if is_poisoned else total}, statistics=statistics)

    def absorb(self, model, statistics):
        model.last.bias.clamp_(-1, 1)


RECIPE, ENGINE = OrdinaryRecipe, OrdinaryEngine
