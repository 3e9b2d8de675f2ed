"""Give the published model's weights, Video Swin's and RoBERTa's this task's names."""

from collections.abc import Mapping

from ds_train.toolkit.models import video_swin
from ds_train.toolkit.weight_files import StoredTensor, in_memory, renamed

_RULES = (
    (r"^backbone\.0\.body\.downsamples\.(\d)\.", r"backbone.layers.\1.downsample."),
    (r"^backbone\.0\.body\.", "backbone."),
    (r"^input_proj\.", "projections."),
    (r"^text_encoder\.", "text."),
    (r"^txt_proj\.fc\.", "text_projection.0."),
    (r"^txt_proj\.layer_norm\.", "text_projection.1."),
    (r"^vlf\.multihead_attn\.", "picture_fusion."),
    (r"^lvf\.multihead_attn\.", "word_fusion."),
    (r"^transformer\.level_embed", "level_positions"),
    (r"^transformer\.reference_points\.", "first_references."),
    (r"^query_embed\.weight", "query_positions"),
    (r"^(transformer\.decoder\.)?bbox_embed\.", "box_heads."),
    (r"^class_embed\.", "class_heads."),
    (r"^transformer\.(encoder|decoder)\.layers\.", r"\1."),
    (r"^(encoder\.\d+)\.self_attn\.|^(decoder\.\d+)\.cross_attn\.", r"\1\2.deformable.branch."),
    (r"^((en|de)coder\.\d+)\.norm1\.", r"\1.deformable.norm."),
    (r"^(encoder\.\d+)\.norm2\.|^(decoder\.\d+)\.norm3\.", r"\1\2.mlp.norm."),
    (r"^(decoder\.\d+)\.self_attn\.", r"\1.attention.branch."),
    (r"^(decoder\.\d+)\.norm2\.", r"\1.attention.norm."),
    (r"^((en|de)coder\.\d+)\.linear", r"\1.mlp.linear"),
    (r"^voc\.enc_self_attn\.(\d+)\.", r"cluster.encoder.\1.attention."),
    (r"^voc\.enc_ffn\.(\d+)\.", r"cluster.encoder.\1.mlp."),
    (r"^voc\.transformer_cross_attention_layers\.(\d+)\.", r"cluster.decoder.\1.cross."),
    (r"^voc\.transformer_self_attention_layers\.(\d+)\.", r"cluster.decoder.\1.attention."),
    (r"^voc\.transformer_ffn_layers\.(\d+)\.", r"cluster.decoder.\1.mlp."),
    (r"^voc\.query_embed\.weight", "cluster.query_positions"),
    (r"^voc\.fq_pos\.weight", "cluster.key_positions"),
    (r"^voc\.decoder_norm\.", "cluster.norm."),
    (r"^(cluster\..*)\.(self_attn|multihead_attn)\.", r"\1.branch."),
    *((rf"\.mlp\.linear{index + 1}\.", f".mlp.branch.layers.{index}.") for index in range(2)),
    (r"^spatial_decoder\.out_lay\.", "mask_features.output."),
    *(
        (rf"^spatial_decoder\.{old}{index + 1}\.", f"mask_features.{new}.{index}.")
        for old, new in (("lay", "convolutions"), ("gn", "norms"), ("adapter", "adapters"))
        for index in range(5)
    ),
)
_BUFFERS = ("position_ids", "token_type_ids", "relative_position_index")
_PATCH_KERNEL = "backbone.patch_embed.proj.weight"


def from_soc(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Rename a published SOC checkpoint's tensors."""
    return renamed(tensors, _RULES, _BUFFERS)


def from_swin(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Take a Video Swin's weights as the backbone, which has one-frame patches and no last norm."""
    named = video_swin.from_published(tensors, "backbone.")
    kernel = named.get(_PATCH_KERNEL)
    if kernel and len(kernel.shape) == 5:
        named[_PATCH_KERNEL] = in_memory(kernel.whole().sum(axis=2, keepdims=True))
    return {name: tensor for name, tensor in named.items() if not name.startswith("backbone.norm.")}


def from_roberta(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Take a pretrained RoBERTa's weights as the text encoder."""
    named = renamed(tensors, [(r"^(roberta\.)?(embeddings|encoder|pooler)\.", r"text.\2.")], _BUFFERS)
    return {name: tensor for name, tensor in named.items() if name.startswith("text.")}
