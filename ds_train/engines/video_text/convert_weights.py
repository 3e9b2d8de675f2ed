"""Give published weights this model's names."""

import re
from collections.abc import Mapping

from ds_train.toolkit.weight_files import StoredTensor, renamed

_BERT = {
    "embeddings.": "text.",
    "encoder.": "fusion.",
    "cls.predictions.bias": "mlm_head.decoder.bias",
    "cls.predictions.": "mlm_head.",
}
_LAVENDER = {
    "enc_img.swin.": "video.swin.",
    "enc_img.fc.": "video.projection.",
    "enc_img.norm.": "video.norm.",
    "enc_img.emb_cls": "video.class_token",
    "enc_img.emb_pos": "video.cell_embedding",
    "enc_img.emb_len": "video.frame_embedding",
    "enc_txt.emb_txt.": "text.",
    "trsfr.": "fusion.",
    "fc.1.": "match_head.hidden.",
    "fc.3.": "match_head.output.",
    "fc_mtm.predictions.bias": "mlm_head.decoder.bias",
    "fc_mtm.predictions.": "mlm_head.",
}
_OLD_NORMS = ((r"LayerNorm\.gamma", "LayerNorm.weight"), (r"LayerNorm\.beta", "LayerNorm.bias"))
_BUFFERS = ("position_ids", "token_type_ids", "relative_position_index")


def from_bert(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Rename a pretrained BERT's tensors as this model's embeddings, fusion layers and MLM head."""
    named = _rename(tensors, _BERT)
    # BERT ties its decoder to the word embeddings and may store only those. Here it starts as a copy.
    if "text.word_embeddings.weight" in named and "mlm_head.decoder.bias" in named:
        named.setdefault("mlm_head.decoder.weight", named["text.word_embeddings.weight"])
    return named


def from_lavender(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Rename a published LAVENDER checkpoint's tensors, and squeeze its learned embeddings."""
    named = _rename(tensors, _LAVENDER)
    for name in named.keys() & {"video.class_token", "video.cell_embedding", "video.frame_embedding"}:
        named[name] = named[name].reshape(*(length for length in named[name].shape if length > 1))
    return named


def _rename(tensors: Mapping[str, StoredTensor], prefixes: Mapping[str, str]) -> dict[str, StoredTensor]:
    """Replace each name's prefix, and leave out the tensors that have none of the prefixes."""
    rules = [(r"^bert\.", ""), *((f"^{re.escape(old)}", new) for old, new in prefixes.items()), *_OLD_NORMS]
    named = renamed(tensors, rules, _BUFFERS)
    return {name: tensor for name, tensor in named.items() if name.startswith(tuple(prefixes.values()))}
