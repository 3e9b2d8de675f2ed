"""Give CLIP's weights, and the published model's, this task's names."""

from collections.abc import Mapping

from ds_train.engines.touch_align.networks.towers import SEEN_FRAMES
from ds_train.toolkit.weight_files import StoredTensor, in_memory, renamed

# The prefixes of the text tower's names.
TEXT = ("text_model.", "text_projection.")
_RULES = (
    (r"^touch_mae_model\.", ""),
    (
        r"^(touch_model\.embeddings\.patch_embedding\.weight|video_position_embedding\.weight|decoder_pos_embed)",
        "unused",
    ),
    (r"^touch_model\.", "touch."),
    (r"^touch_projection\.", "touch.projection."),
    (r"^video_patch_embedding\.weight", "touch.kernel"),
    (r"^sensor_token", "touch.sensors"),
    (r"^vision_model\.", "vision."),
    (r"^visual_projection\.", "vision.projection."),
    (r"\.embeddings\.patch_embedding\.weight", ".kernel"),
    (r"\.embeddings\.class_embedding", ".class_token"),
    (r"\.embeddings\.position_embedding\.weight", ".positions"),
    (r"\.pre_layrnorm\.", ".input_norm."),
    (r"\.post_layernorm\.", ".output_norm."),
    (r"\.encoder\.(base_model\.model\.)?layers\.", ".layers."),
    (r"\.base_layer\.", "."),
    (r"\.lora_A\.default\.", ".lora_down."),
    (r"\.lora_B\.default\.", ".lora_up."),
    (r"^logit_scale", "log_scale"),
    (r"^cross_sensor_head\.", "matcher."),
    (r"^mask_token", "decoder.mask_token"),
    (r"^decoder_embed\.", "decoder.entry."),
    (r"^decoder_norm\.", "decoder.output_norm."),
    (r"^decoder_pred\.", "decoder.still_head."),
    (r"^decoder_pred_video\.", "decoder.clip_head."),
    (r"^touch_decoder_blocks\.", "decoder.layers."),
    (r"\.attention\.attention\.(q|k|v)[a-z]+\.", r".self_attn.\1_proj."),
    (r"\.attention\.output\.dense\.", ".self_attn.out_proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layernorm_before\.", ".layer_norm1."),
    (r"\.layernorm_after\.", ".layer_norm2."),
)
_UNUSED = ("unused", "position_ids")


def from_published(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Rename a published checkpoint of either stage, or of the touch encoder, without its text tower."""
    named = renamed(tensors, _RULES, _UNUSED)
    for name in named.keys() & {"log_scale", "decoder.mask_token"}:
        named[name] = named[name].reshape(named[name].size)
    kernel = named.get("vision.kernel")
    if kernel and len(kernel.shape) == 4:
        named["vision.kernel"] = kernel.reshape(kernel.shape[0], 1, *kernel.shape[1:])
    return {name: tensor for name, tensor in named.items() if not name.startswith(TEXT)}


def vision_of(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Take the vision tower from CLIP's weights or from a published checkpoint."""
    return {name: tensor for name, tensor in from_published(tensors).items() if name.startswith("vision.")}


def text_of(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Take the text tower from CLIP's weights or from a published checkpoint."""
    return {name: tensor for name, tensor in renamed(tensors, (), _UNUSED).items() if name.startswith(TEXT)}


def touch_from_clip(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Start the touch tower as a copy of CLIP's vision tower.

    As published, each frame gets the whole patch kernel, and not a third of it.
    """
    named = {name.replace("vision.", "touch.", 1): tensor for name, tensor in vision_of(tensors).items()}
    if "touch.kernel" in named:
        named["touch.kernel"] = in_memory(named["touch.kernel"].whole().repeat(SEEN_FRAMES, axis=1))
    return named
