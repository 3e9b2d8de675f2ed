"""transformers architectures at tiny sizes. All else is their default, dropout and LayerDrop included."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

WORDS, LENGTH, SIDE, CLASSES = 48, 10, 32, 3
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = LAYERS | TOKENS
DECODER = TEXT | {"num_key_value_heads": 1}
VISION = LAYERS | {"image_size": SIDE, "patch_size": 8}
CLASSIFIER = {"num_labels": CLASSES}
SEQ2SEQ = {"d_model": 16} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
WAVES = TEXT | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
IMAGE_TOKEN = WORDS - 1


def floats(rng, *shape):
    return torch.tensor(rng.standard_normal(shape), dtype=torch.float32)


def words(rng, count, length=LENGTH):
    return torch.tensor(rng.integers(3, IMAGE_TOKEN, (count, length)))


def text(rng, count):
    tokens, mask = words(rng, count), torch.ones(count, LENGTH, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def translation(rng, count):
    return text(rng, count) | {"labels": words(rng, count, 6)}


def pixels(rng, count):
    return {"pixel_values": floats(rng, count, 3, SIDE, SIDE)}


def classes(rng, count):
    return {"labels": torch.tensor(rng.integers(0, CLASSES, count))}


def pictures(rng, count):
    return pixels(rng, count) | classes(rng, count)


def clips(rng, count):
    return {"pixel_values": floats(rng, count, 4, 3, SIDE, SIDE)} | classes(rng, count)


def regions(rng, count):
    return pixels(rng, count) | {"labels": torch.tensor(rng.integers(0, CLASSES, (count, SIDE, SIDE)))}


def boxes(rng, count):
    def objects(found):
        places = torch.tensor(rng.uniform(0.2, 0.5, (found, 4)), dtype=torch.float32)
        return {"class_labels": classes(rng, found)["labels"], "boxes": places}

    return pixels(rng, count) | {"labels": [objects(int(rng.integers(1, 3))) for _ in range(count)]}


def speech(rng, count):
    return {"input_values": floats(rng, count, 400), "labels": words(rng, count, 4)}


def spectrograms(rng, count):
    return {"input_features": floats(rng, count, 8, 24), "labels": words(rng, count, 4)}


def sounds(rng, count):
    return {"input_values": floats(rng, count, 32, 16)} | classes(rng, count)


def pairs(rng, count):
    return pixels(rng, count) | {"input_ids": words(rng, count), "return_loss": True}


def captions(rng, count):
    return pixels(rng, count) | text(rng, count)


def chats(rng, count):
    """Sixteen picture tokens, and then words."""
    tokens = torch.cat([torch.full((count, 16), IMAGE_TOKEN), words(rng, count)], dim=1)
    labels = tokens.masked_fill(tokens == IMAGE_TOKEN, -100)
    return pixels(rng, count) | {"input_ids": tokens, "labels": labels}


def tiled_chats(rng, count):
    batch = chats(rng, count)
    return batch | {"pixel_values": batch["pixel_values"][:, None]}


@dataclass(frozen=True)
class Architecture:
    field: str
    auto_class: str
    inputs: Callable
    sizes: dict

    @property
    def kind(self):
        return getattr(transformers, self.auto_class)


def causal(sizes, field="text"):
    return Architecture(field, "AutoModelForCausalLM", text, sizes)


def masked(sizes):
    return Architecture("text", "AutoModelForMaskedLM", text, sizes)


def seq2seq(sizes, field="encoder-decoder"):
    return Architecture(field, "AutoModelForSeq2SeqLM", translation, sizes)


def vision(sizes):
    return Architecture("vision", "AutoModelForImageClassification", pictures, sizes | CLASSIFIER)


def detector(sizes):
    return Architecture("detection", "AutoModelForObjectDetection", boxes, sizes | CLASSIFIER)


def vision_language(auto_class, inputs, text_config, vision_config, **sizes):
    towers = {"text_config": text_config, "vision_config": vision_config}
    return Architecture("vision-language", auto_class, inputs, towers | sizes)


EXPERTS = "mixture of experts"
LLAMA = DECODER | {"model_type": "llama"}
BACKBONE = {"backbone_config": RESNET | {"model_type": "resnet", "out_features": ["stage2"]}}
ZOO = {
    "llama": causal(DECODER),
    "qwen3": causal(DECODER | {"head_dim": 8, "tie_word_embeddings": True}),
    "gemma2": causal(DECODER | {"head_dim": 8}),
    "phi3": causal(DECODER),
    "gpt2": causal(TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gpt_neox": causal(TEXT),
    "opt": causal(TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "bloom": causal(TOKENS | {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "mamba": causal(TOKENS | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2}),
    "bert": masked(TEXT),
    "albert": masked(TEXT | {"embedding_size": 8}),
    "deberta-v2": masked(TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "modernbert": masked(TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "mixtral": causal(DECODER | {"num_local_experts": 4}, EXPERTS),
    "qwen2_moe": causal(
        DECODER
        | {"num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        EXPERTS,
    ),
    "switch_transformers": seq2seq(
        T5
        | {"num_decoder_layers": 2, "num_experts": 8}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        EXPERTS,
    ),
    "t5": seq2seq(T5),
    "bart": seq2seq(TOKENS | SEQ2SEQ),
    "m2m_100": seq2seq(TOKENS | SEQ2SEQ),
    "vit": vision(VISION),
    "dinov2": vision(VISION),
    "beit": vision(VISION | {"use_relative_position_bias": True}),
    "swin": vision(
        {"image_size": SIDE, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2}
    ),
    "resnet": vision(RESNET),
    "convnext": vision({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "vit_mae": Architecture(
        "vision",
        "AutoModelForPreTraining",
        pixels,
        VISION | {f"decoder_{key}": LAYERS[key] for key in LAYERS},
    ),
    "videomae": Architecture(
        "vision", "AutoModelForVideoClassification", clips, VISION | CLASSIFIER | {"num_frames": 4}
    ),
    "segformer": Architecture(
        "vision",
        "AutoModelForSemanticSegmentation",
        regions,
        CLASSIFIER
        | {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16]}
        | {"num_attention_heads": [1, 2], "decoder_hidden_size": 8},
    ),
    "wav2vec2": Architecture("audio", "AutoModelForCTC", speech, WAVES),
    "whisper": Architecture(
        "audio",
        "AutoModelForSpeechSeq2Seq",
        spectrograms,
        TOKENS
        | SEQ2SEQ
        | {"num_mel_bins": 8, "max_source_positions": 12, "decoder_start_token_id": 1}
        | {"begin_suppress_tokens": None},
    ),
    "audio-spectrogram-transformer": Architecture(
        "audio",
        "AutoModelForAudioClassification",
        sounds,
        LAYERS | CLASSIFIER | {"max_length": 32, "num_mel_bins": 16, "patch_size": 8},
    ),
    "detr": detector(SEQ2SEQ | BACKBONE | {"num_queries": 4}),
    "yolos": detector(VISION | {"image_size": [SIDE, SIDE], "num_detection_tokens": 4}),
    "clip": vision_language("AutoModel", pairs, TEXT, VISION, projection_dim=8),
    "siglip": vision_language("AutoModel", pairs, TEXT, VISION),
    "blip": vision_language("AutoModelForImageTextToText", captions, TEXT, VISION),
    "llava": vision_language(
        "AutoModelForImageTextToText",
        chats,
        LLAMA,
        VISION | {"model_type": "clip_vision_model"},
        image_token_index=IMAGE_TOKEN,
    ),
    "idefics3": vision_language(
        "AutoModelForImageTextToText", tiled_chats, LLAMA, VISION, image_token_id=IMAGE_TOKEN, scale_factor=1
    ),
}
