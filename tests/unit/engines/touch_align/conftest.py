import json

import pytest
import torch
from transformers import CLIPConfig, CLIPModel

from tests.support.engines import engine_of
from tests.support.helpers import SMALL_TOUCH


@pytest.fixture
def make_engine(touches, tmp_path):
    def make(*overrides, recipe="tiny", data=touches / "train"):
        return engine_of(f"touch-align/{recipe}", [*SMALL_TOUCH, *overrides], data, tmp_path)

    return make


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory):
    """A whole CLIP as transformers saves it, in several files. Its tokenizer spells words out."""
    folder, letters = tmp_path_factory.mktemp("clip"), "abcdefghijklmnopqrstuvwxyz<|>"
    pieces = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        "ab</w>",
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    (folder / "vocab.json").write_text(json.dumps({piece: at for at, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\na b</w>\n")
    sizes = {"hidden_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    text = {
        **sizes,
        "vocab_size": len(pieces),
        "bos_token_id": len(pieces) - 2,
        "eos_token_id": len(pieces) - 1,
    }
    torch.manual_seed(0)
    config = CLIPConfig(
        vision_config={**sizes, "image_size": 24, "patch_size": 6}, text_config=text, projection_dim=10
    )
    CLIPModel(config).save_pretrained(folder, max_shard_size="30KB")
    return folder
