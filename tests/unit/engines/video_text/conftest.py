import tempfile
from pathlib import Path

import pytest

from data_tools.reader import Dataset
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.modeling.assets import write_assets
from ds_train.recipe.loading import load_recipe
from tests.support.helpers import SMALL


@pytest.fixture
def make_engine(clips, tmp_path):
    def make(*overrides, recipe="video-text/tiny", dataset=None):
        loaded = load_recipe(recipe, [*(SMALL if "tiny" in recipe else []), *overrides])
        assets = Path(tempfile.mkdtemp(dir=tmp_path))
        write_assets(VideoTextEngine, loaded, [dataset or Dataset(clips / "train")], assets)
        return VideoTextEngine(loaded, assets)

    return make


@pytest.fixture
def bert_folder(tmp_path):
    """Makes a local BERT folder with this configuration, and special tokens where bert-base has them."""

    def make(**config):
        from transformers.models.bert.configuration_bert import BertConfig

        special = {
            0: "[PAD]",
            100: "[UNK]",
            101: "[CLS]",
            102: "[SEP]",
            103: "[MASK]",
            104: "true",
            105: "false",
        }
        words = [special.get(at, f"w{at}") for at in range(config.get("vocab_size", 200))]
        BertConfig(**config).save_pretrained(tmp_path / "bert")
        (tmp_path / "bert" / "vocab.txt").write_text("\n".join(words))
        return tmp_path / "bert"

    return make
