"""What a chat model needs besides its weights: its config, and its tokenizer or processor."""

import shutil
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import modeling_auto

from data_tools.errors import UserError, first_line
from data_tools.util.files import read_text
from ds_train import pretrained
from ds_train.engines.chat.config import ChatRecipe
from ds_train.task import Origins, own_asset
from ds_train.toolkit.sizes import transformer_sizes

PACKS_PREFIX = "packs-"
_MAX_TEMPLATE_BYTES = 1 << 20
_TEMPLATE = "chat_template.jinja"
_TURN_START = "<|im_start|>"
_TURN_END = "<|im_end|>"
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model_assets(recipe: ChatRecipe, origins: Origins, folder: Path) -> None:
    """Save those of the run that `init.weights` names, or else of `model`, or else of a new Llama."""
    if origins.inherited:
        own_asset(origins.inherited, "config.json", "chat")
        ignored = shutil.ignore_patterns(f"{PACKS_PREFIX}*", "transformers.json")
        shutil.copytree(origins.inherited, folder, ignore=ignored, dirs_exist_ok=True)
    elif recipe.model:
        pretrained.write_config("model", recipe.model, folder)
    else:
        tokenizer = save_byte_tokenizer(folder)
        transformers.LlamaConfig(
            **transformer_sizes(recipe.size),
            vocab_size=len(tokenizer),
            max_position_embeddings=recipe.max_length,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        ).save_pretrained(folder)

    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*")):
        if not origins.shapes_only:
            raise UserError(f"model: {recipe.model} has no tokenizer")
        save_byte_tokenizer(folder)  # A config alone is enough for a plan.
    if recipe.template:
        (folder / "chat_template.json").unlink(missing_ok=True)
        (folder / _TEMPLATE).write_text(read_text(recipe.template, _MAX_TEMPLATE_BYTES), encoding="utf-8")


def read_config(assets: Path) -> Any:
    """Read the model's transformers config."""
    own_asset(assets, "config.json", "chat")
    return transformers.AutoConfig.from_pretrained(assets, trust_remote_code=False)


def auto_class(config: Any) -> Any:
    """Choose the Auto class that builds this model, or refuse one that is neither causal nor reads images."""
    if (
        config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and not config.is_encoder_decoder
    ):
        return transformers.AutoModelForImageTextToText
    architectures = config.architectures or ["CausalLM"]
    # transformers also has a causal class for BERT, whose published weights attend both ways.
    is_causal = architectures[0].endswith(("CausalLM", "LMHeadModel"))
    if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and is_causal:
        return transformers.AutoModelForCausalLM
    raise UserError(
        f"model: {architectures[0]} is neither a causal language model nor an image-text-to-text one"
    )


def read_processor(assets: Path, config: Any, split_images: bool | None) -> Any:
    """Read a language model's tokenizer, or a vision-language model's processor."""
    sees_images = auto_class(config) is transformers.AutoModelForImageTextToText
    reader = transformers.AutoProcessor if sees_images else transformers.AutoTokenizer
    try:
        processor = reader.from_pretrained(assets, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"model: its {reader.__name__} does not load: {first_line(error)}") from None
    if split_images is not None:
        if not hasattr(getattr(processor, "image_processor", None), "do_image_splitting"):
            raise UserError("vision.split_images would do nothing, as this model does not split images")
        processor.image_processor.do_image_splitting = split_images
    return processor


def save_byte_tokenizer(folder: Path) -> Any:
    """Save a tokenizer with a token for each byte, and the ChatML template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, merges=[]))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens([_TURN_START, _TURN_END])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token=_TURN_END)
    tokenizer.chat_template = _CHATML
    tokenizer.save_pretrained(folder)
    return tokenizer
