"""Give every dual encoder of transformers one interface: unit embeddings, a scale and a bias."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from data_tools.errors import UserError
from ds_train.engines.image_text.config import Objective
from ds_train.engines.image_text.data import Inputs
from ds_train.task import Pairs

_TOWERS = {"image": ("vision_model", "visual_projection"), "text": ("text_model", "text_projection")}
# transformers reads a padding mask to see if it can skip it, which makes the host wait for the GPU. These
# text towers need none, since no token looks ahead to the padding.
_CAUSAL = ("clip_text_model", "metaclip_2_text_model")
# And these take a mask that is ready to add to the attention's logits.
_BERTS = (
    "bert",
    "roberta",
    "xlm-roberta",
    "align_text_model",
    "altclip_text_model",
    "chinese_clip_text_model",
)


class DualEncoder(nn.Module):
    """Wraps a transformers model such as CLIP. It adds no tensor, so `from_pretrained` opens its export."""

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__()
        has_towers = hasattr(model, "vision_model") and hasattr(model, "text_model")
        if not has_towers or not (hasattr(model, "logit_scale") or hasattr(model, "temperature")):
            raise UserError(f"model: {type(model).__name__} is not a dual encoder, such as CLIP or SigLIP")
        self.model = model
        self.objective = objective
        self.has_bias = hasattr(model, "logit_bias")
        self.is_sigmoid = objective.loss == "sigmoid" if objective.loss else self.has_bias
        if self.has_bias and not self.is_sigmoid:
            model.logit_bias.requires_grad_(False)

    def lock(self, tower: str) -> None:
        """Freeze the "image" or the "text" tower and its projection, with their dropout and statistics."""
        for name, module in self.model.named_children():
            if name in _TOWERS[tower]:
                module.requires_grad_(False).eval()

    def blocks(self) -> list[nn.Module]:
        """Return the layers of both towers."""
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def forward(self, images: Inputs, texts: Inputs) -> Pairs:
        """Embed a micro-batch's images and captions, each as [samples, width], for the contrastive loss."""
        return Pairs(self.embed_images(images), self.embed_texts(texts), self.scale(), self.bias())

    def embed_images(self, images: Inputs) -> Tensor:
        """Embed what `Processor.images` gives, as fp32 [images, width] of unit length."""
        features = self.model.get_image_features(**self._on_device(images)).pooler_output
        return functional.normalize(features.float())

    def embed_texts(self, texts: Inputs) -> Tensor:
        """Embed what `Processor.texts` gives, as fp32 [texts, width] of unit length."""
        texts = self._on_device(texts)
        text_type = self.model.config.get_text_config().model_type
        if text_type in _CAUSAL:
            texts.pop("attention_mask", None)
        elif text_type in _BERTS and "attention_mask" in texts:
            is_padding = 1 - texts["attention_mask"][:, None, None].to(self.model.dtype)
            texts["attention_mask"] = is_padding * torch.finfo(self.model.dtype).min
        return functional.normalize(self.model.get_text_features(**texts).pooler_output.float())

    def scale(self) -> Tensor:
        """Return the inverse temperature, as a scalar."""
        if hasattr(self.model, "temperature"):
            scale = 1 / self.model.temperature.float()
        else:
            scale = self.model.logit_scale.float().exp().squeeze()
        return scale.clamp(max=self.objective.max_scale) if self.objective.max_scale else scale

    def bias(self) -> Tensor | None:
        """Return the sigmoid loss's bias as a scalar, or None for the softmax loss."""
        if not self.is_sigmoid:
            return None
        if self.has_bias:
            return self.model.logit_bias.float().squeeze()
        return torch.full((), self.objective.bias, device=self.model.device)

    def _on_device(self, inputs: Inputs) -> Inputs:
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
