"""Wrap a linear layer in peft's LoRA layer. Only a run with LoRA imports this, as peft is slow to import."""

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn

from ds_train.config import Lora


class AdaptedLinear(lora.Linear):
    """peft's layer, except that its `weight` includes the adapter.

    Some modules read a child's weight in place of calling it, as `nn.TransformerEncoderLayer` does in
    evaluation. With peft's own `weight` they would skip the adapter, and differ from the merged export.
    """

    @property
    def weight(self) -> Tensor:
        """The merged weight. As in peft, only a call of the layer gives the adapter a gradient."""
        weight = self.get_base_layer().weight
        if not weight.numel():  # ZeRO-3 has left it empty, outside the model's call.
            return weight
        with torch.no_grad():
            update = self.lora_B["default"].weight @ self.lora_A["default"].weight
            return weight + self.scaling["default"] * (update.T if self.fan_in_fan_out else update)


def with_adapter(layer: nn.Module, settings: Lora, *, is_transposed: bool) -> nn.Module:
    """Return a module that holds `layer` and a new adapter, whose first values are peft's.

    Args:
        is_transposed: Whether the layer's weight is [inputs, outputs].
    """
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.effective_alpha,
        lora_dropout=settings.dropout,
        target_modules=["layer"],
        fan_in_fan_out=is_transposed,
    )
    # peft is shown only this layer: in a whole model it would match names by rules of its own.
    holder = nn.ModuleDict({"layer": layer})
    peft.inject_adapter_in_model(config, holder)
    adapted = holder["layer"]
    adapted.__class__ = AdaptedLinear
    return adapted.train(layer.training)
