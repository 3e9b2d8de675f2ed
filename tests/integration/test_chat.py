"""The chat task on real ranks, with packing on."""

import numpy as np
import pytest
import torch
import transformers

import ds_train
from ds_train.checkpoint.export import ExportOptions, export
from ds_train.checkpoint.saved import SavedModel
from ds_train.commands.show import show
from ds_train.testing import check_task
from tests.support.helpers import SMALL_CHAT, curve, rows_of
from tests.support.many_runs import LAYOUTS, Resuming, TaskRuns, train_layouts

BATCH = ["train.steps=20", "train.global_batch=5", "train.micro_batch=1", "run.deterministic=true"]
BATCH += ["optim.lr=5e-3"]


@pytest.fixture(scope="module")
def runs(data_of, tmp_path_factory):
    settings = [*SMALL_CHAT, *BATCH, *data_of("chat")]
    return TaskRuns("chat/tiny", settings, tmp_path_factory.mktemp("chat")).with_reference()


def test_rows_are_packed_and_everything_is_reported(runs):
    assert min(curve(runs.reference, "tokens")) > 0.8 * 512
    assert curve(runs.reference)[-1] < 0.9 * curve(runs.reference)[0]
    (evaluation,) = rows_of(runs.reference, "eval/val/loss")
    assert evaluation["eval/val/perplexity"] == pytest.approx(np.exp(evaluation["eval/val/loss"]))
    assert evaluation["eval/val/samples"] == 22 and 0 < evaluation["eval/val/token_accuracy"] < 1
    assert all(curve(runs.reference, "tokens_per_second")) and all(curve(runs.reference, "flop_utilization"))
    assert len(list(runs.reference.glob("previews/**/*.png"))) == 1


def test_the_export_answers_as_it_does_through_transformers(runs, tmp_path):
    export(SavedModel.find(runs.reference), tmp_path / "export", ExportOptions())
    (ours,) = ds_train.load(tmp_path / "export").predict(prompt="Spell cat backwards.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Spell cat backwards."}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").generate(
            **inputs, max_new_tokens=6
        )
    answer = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert tokens.shape[1] > inputs["input_ids"].shape[1] and ours["answer"] == answer.strip()


def test_a_sample_is_shown_with_its_targets_marked(runs, capsys):
    show("chat/tiny", runs.settings, row=1)
    assert "<|im_start|>assistant\n⟦" in capsys.readouterr().out


@pytest.mark.parametrize(("ranks", "layouts"), LAYOUTS)
def test_every_layout_gives_the_same_curve(runs, tmp_path, ranks, layouts):
    for run in train_layouts(runs.recipe, tmp_path, ranks, layouts):
        runs.check(run)


class TestResuming(Resuming):
    pass


@pytest.mark.full
def test_lora_on_packed_rows_trains_as_a_plain_loop_does(runs):
    check_task("chat/tiny", *runs.settings, "lora.rank=2", "lora.dropout=0.1", steps=6)
