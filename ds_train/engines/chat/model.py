"""A transformers model that scores only its targets, and keeps the conversations of one row apart."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from data_tools.errors import UserError
from ds_train.engines.chat.losses import LogitShaping, chunked_cross_entropy
from ds_train.toolkit.attention import Segments, attend_within_segments, segments_of

# In these, tokens meet only in attention, and a test shows that packed conversations stay apart.
PACKABLE = (
    "gemma",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
_ATTENTION = "within_conversations"


def can_pack(config: Any) -> bool:
    """Whether this model is known to keep the conversations of one row apart."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    # Those two change their frequencies with the longest position in the row.
    return config.model_type in PACKABLE and rope not in ("dynamic", "longrope")


def attend_within_conversations(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    conversations: Segments | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Run causal attention on each conversation of a row alone, which also spares the masked products.

    Without `conversations`, as in generation, this is transformers' usual attention.

    Args:
        query: [1, heads, tokens, head width]. `key` and `value` may have fewer heads.

    Returns:
        [1, tokens, heads, head width], and no attention weights.
    """
    if conversations is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    mixed = attend_within_segments(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        conversations,
        scale=options.get("scaling"),
        dropout=options.get("dropout", 0.0),
        is_causal=True,
        window=options.get("sliding_window"),
    )
    return mixed, None


AttentionInterface.register(_ATTENTION, attend_within_conversations)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


class ScoringHead(nn.Linear):
    """An output layer that can give its loss in place of its logits. ZeRO-3 gathers it for either call."""

    compiles = False

    def forward(
        self, hidden: Tensor, labels: Tensor | None = None, shaping: LogitShaping | None = None
    ) -> Any:
        """Return logits [..., vocabulary], or with `labels` what `chunked_cross_entropy` returns."""
        if labels is None:
            return super().forward(hidden)
        return chunked_cross_entropy(
            hidden,
            self.weight,
            self.bias,
            labels,
            shaping or LogitShaping(),
            compiles=self.compiles and self.training,
        )


class ChatModel(nn.Module):
    """Adds the loss to a causal model, and no tensors. So its export is that of the model itself.

    Args:
        model: A transformers causal or image-text-to-text model.
        chunk_logits: Whether to compute logits in chunks, if the output layer is a plain linear one.
        compiles: Whether a chunk's softmax is compiled in training.
    """

    def __init__(self, model: Any, *, chunk_logits: bool, compiles: bool = False) -> None:
        super().__init__()
        self.model = model
        if can_pack(model.config):
            model.config._attn_implementation = _ATTENTION
        head = model.get_output_embeddings()
        if chunk_logits and type(head) is nn.Linear:
            head.__class__ = ScoringHead
            head.compiles = compiles  # type: ignore[assignment]
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._shaping = LogitShaping(scale, getattr(config, "final_logit_softcapping", None))
        self._is_shaping_checked = False

    def forward(self, inputs: dict[str, Any], positions: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the targets of a micro-batch.

        Args:
            inputs: The transformers model's own, with `input_ids` [rows, length].
            positions: [targets]. The tokens that predict them, counted through all rows.
            labels: [targets].

        Returns:
            The summed cross-entropy, and the number of targets that were the likeliest token.
        """
        if "conversation_lengths" in inputs:
            inputs = dict(inputs)
            inputs["conversations"] = segments_of(inputs.pop("conversation_lengths"), 1, labels.device)
            # Given any mask of four dimensions, transformers does not build its own.
            inputs["attention_mask"] = labels.new_zeros((1, 1, 1, 1), dtype=torch.bool)
        head = self.model.get_output_embeddings()
        is_chunked = isinstance(head, ScoringHead)
        seen: dict[str, Tensor] = {}

        def select_targets(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen["hidden"] = arguments[0].flatten(0, 1).index_select(0, positions)
            # When chunking, one token goes on, to show what the model does to its logits.
            return arguments[0][:1, :1].detach() if is_chunked else seen["hidden"][None]

        with ExitStack() as hooks:
            hooks.enter_context(head.register_forward_pre_hook(select_targets))
            if is_chunked and not self._is_shaping_checked:
                hooks.enter_context(
                    head.register_forward_hook(lambda *call: seen.update(raw=call[2].detach().clone()))
                )
            logits = self.model(**inputs, use_cache=False).logits[0].float()

        if not is_chunked:
            return functional.cross_entropy(logits, labels, reduction="sum"), (
                logits.argmax(-1) == labels
            ).sum()
        if "raw" in seen and not logits.is_meta:
            self._check_shaping(seen["raw"][0], logits)
        return head(seen["hidden"], labels, self._shaping)

    def _check_shaping(self, raw: Tensor, logits: Tensor) -> None:
        """Refuse, once, a model that changes its output layer's logits in a way that chunking would miss."""
        tolerance = 8 * torch.finfo(raw.dtype).eps
        shaped = self._shaping(raw.float())
        if shaped.shape != logits.shape or not torch.allclose(
            shaped, logits, tolerance, tolerance, equal_nan=True
        ):
            raise UserError(
                f"{type(self.model).__name__} changes the logits of its output layer; set chunk_logits=false"
            )
        self._is_shaping_checked = True
