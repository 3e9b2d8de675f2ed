"""Rename published weights to this task's parameter names. Tensors that already have them are unchanged."""

import re
from collections.abc import Mapping

import numpy as np

from ds_train.toolkit.weight_files import StoredTensor, in_memory, renamed

_VQVAE = (
    (r"^quant_conv\.", "encoder.latent."),
    (r"^post_quant_conv\.", "decoder.latent."),
    (r"^quantize\.embedding\.weight", "quantizer.codebook"),
    (r"^quantize\.quant_resi\.qresi_ls\.", "quantizer.refiners."),
    (r"\.conv_in\.", ".stem."),
    (r"\.conv_out\.", ".head."),
    (r"\.norm_out\.", ".norm."),
    (r"\.(down|up)\.", ".levels."),
    (r"\.(down|up)sample\.conv\.", ".resize."),
    (r"\.mid\.block_1\.", ".middle.0."),
    (r"\.mid\.attn_1\.", ".middle.1."),
    (r"\.mid\.block_2\.", ".middle.2."),
    (r"\.block\.", ".blocks."),
    (r"\.attn\.", ".attention."),
    (r"\.nin_shortcut\.", ".shortcut."),
    (r"\.proj_out\.", ".out."),
)
_GENERATOR = (
    (r"^class_emb\.", "classes."),
    (r"^lvl_embed\.weight", "levels"),
    (r"^mask_embed\.weight", "mask_vector"),
    (r"^pos_start", "start"),
    (r"^pos_1LC", "positions"),
    (r"^word_embed[._]", "latent."),
    (r"^base_blocks\.", "shared."),
    (r"^(ns_|(?=head))", "next_scale."),
    (r"^mask_(?=blocks|head)", "masked."),
    (r"\.head\.(?=weight|bias)", ".head.out."),
    (r"\.head_nm\.", ".head."),
    (r"\.ada_lin\.1\.", ".modulation."),
    (r"\.attn\.", ".attention."),
    (r"\.mat_qkv\.weight", ".qkv"),
    (r"\.q_bias", ".query_bias"),
    (r"\.v_bias", ".value_bias"),
    (r"\.scale_mul_1H11", ".log_sharpness"),
    (r"\.proj\.", ".out."),
    (r"\.ffn\.fc1\.", ".mlp.0."),
    (r"\.ffn\.fc2\.", ".mlp.2."),
)
_UNUSED_BUFFERS = ("ema_vocab_hit_SV", "lvl_1L", "attn_bias_for_masking", "zero_k_bias")


def from_vqvae(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Convert the published tokenizer's tensors."""
    converted = renamed(tensors, _VQVAE, _UNUSED_BUFFERS)
    codebook = converted.get("quantizer.codebook")
    if codebook:  # If it is trained further, every code starts alive.
        converted.setdefault("quantizer.usage", in_memory(np.ones(codebook.shape[:1], np.float32)))
    return converted


def from_generator(tensors: Mapping[str, StoredTensor], shared_blocks: int) -> dict[str, StoredTensor]:
    """Convert a published generator's tensors.

    Args:
        shared_blocks: How many blocks the two branches share. Files from phase 1 and from VAR keep all their
            blocks in one list, which is split here.
    """
    converted = {}
    for name, tensor in renamed(tensors, _GENERATOR, _UNUSED_BUFFERS).items():
        block = re.fullmatch(r"blocks\.(\d+)(\..*)", name)
        if block:
            index = int(block[1])
            prefix = (
                f"shared.{index}" if index < shared_blocks else f"next_scale.blocks.{index - shared_blocks}"
            )
            name = prefix + block[2]
        if name.endswith(("start", "mask_vector", "log_sharpness")):
            tensor = tensor.reshape(tensor.size)
        converted[name] = tensor.reshape(*tensor.shape[-2:]) if name == "positions" else tensor
    return converted
