"""Rename the weights of the published model, or of a transformers ViT, to this task's parameter names."""

import math
from collections.abc import Mapping

import torch
from torch.nn import functional

from ds_train.toolkit.weight_files import StoredTensor, in_memory, renamed

_POSITIONS = "encoder.embeddings.position_embeddings"
_PIX2POLY = (
    (r"^encoder\.model\.cls_token", "encoder.embeddings.cls_token"),
    (r"^encoder\.model\.pos_embed", _POSITIONS),
    (r"^encoder\.model\.patch_embed\.proj\.", "encoder.embeddings.patch_embeddings.projection."),
    (r"^encoder\.model\.norm\.", "encoder.layernorm."),
    (r"^encoder\.model\.blocks\.", "encoder.layers."),
    (r"^(encoder\..*)\.norm1\.", r"\1.layernorm_before."),
    (r"^(encoder\..*)\.norm2\.", r"\1.layernorm_after."),
    (r"\.attn\.proj\.", ".attention.o_proj."),
    (r"\.attn\.qkv\.|\.self_attn\.in_proj_", ".attention.fused_proj."),
    (r"\.multihead_attn\.in_proj_", ".cross.fused_proj."),
    (r"\.self_attn\.out_proj\.", ".attention.o_proj."),
    (r"\.multihead_attn\.out_proj\.", ".cross.o_proj."),
    (r"^decoder\.decoder\.", "decoder."),
    (r"^decoder\.decoder_pos_embed", "decoder.token_positions.table"),
    (r"^decoder\.encoder_pos_embed", "decoder.patch_positions.table"),
    (r"^scorenet1\.", "scorers.0."),
    (r"^scorenet2\.", "scorers.1."),
    (r"^bin_score", "dustbin"),
)
_VIT = (
    (r"^(vit\.)?encoder\.layer\.", "layers."),
    (r"^(vit\.)?(embeddings|layers|layernorm)\.", r"encoder.\2."),
    (r"\.attention\.attention\.([qkv])\w+\.", r".attention.\1_proj."),
    (r"\.attention\.output\.dense\.", ".attention.o_proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
)


def from_pix2poly(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Convert a Pix2Poly checkpoint: split its fused projections, and flatten its 1×1 convolutions."""
    converted = {}
    for name, tensor in renamed(tensors, _PIX2POLY, ("num_batches_tracked",)).items():
        if "fused_proj" in name:
            third = tensor.size // 3
            for index, part in enumerate("qkv"):
                shape = (tensor.shape[0] // 3, *tensor.shape[1:])
                converted[name.replace("fused", part)] = tensor.part(index * third, third).reshape(*shape)
        elif name.startswith("scorers.") and tensor.shape[2:] == (1, 1):
            converted[name] = tensor.reshape(*tensor.shape[:2])
        else:
            converted[name] = tensor.reshape(tensor.size) if name == "dustbin" else tensor
    return converted


def slots_in(tensors: Mapping[str, StoredTensor]) -> int | None:
    """Return a checkpoint's number of slots, or None if it has no table of token positions."""
    positions = from_pix2poly(tensors).get("decoder.token_positions.table")
    return positions.shape[1] // 2 if positions and len(positions.shape) == 3 else None


def from_vit(tensors: Mapping[str, StoredTensor], grid: int) -> dict[str, StoredTensor]:
    """Convert a ViT to the encoder, and resize its position embeddings to `grid` patches a side."""
    converted = {
        name: tensor
        for name, tensor in renamed(tensors, _VIT, ("mask_token",)).items()
        if name.startswith("encoder.")
    }
    side = math.isqrt(converted[_POSITIONS].shape[1] - 1) if _POSITIONS in converted else grid
    if side != grid:
        class_token, patches = torch.tensor(converted[_POSITIONS].whole()).tensor_split([1], dim=1)
        resized = functional.interpolate(patches.mT.unflatten(-1, (side, side)), (grid, grid), mode="bicubic")
        converted[_POSITIONS] = in_memory(torch.cat([class_token, resized.flatten(2).mT], dim=1).numpy())
    return converted
