"""Drawing samples, and writing them."""

import numpy as np
import pytest
import torch
from PIL import Image

import ds_train
from benchmarks.plain_generator import plain_sample
from data_tools.errors import UserError
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.team import RankTeam
from ds_train.engines.masked_image.classes import Classes
from ds_train.engines.masked_image.config import PredictOptions, Sampling
from ds_train.engines.masked_image.predict import write_samples
from ds_train.engines.masked_image.sampling import Sampler, schedule
from ds_train.engines.masked_image.scales import Scales
from tests.support.engines import export_of, lively_model

WANTED = [(0, 0), (0, 1), (5, 0)]


@pytest.fixture
def make_sampler(make_masked):
    engine = make_masked()
    model = lively_model(engine).requires_grad_(False)
    quantizer = engine.tokenizer.quantizer(torch.device("cpu"))
    return lambda **settings: Sampler(model, quantizer, Sampling(**settings), seal_hidden=False)


@pytest.mark.parametrize(
    "settings", [{}, {"refine": 3, "guidance": 4, "top_k": 8, "top_p": 0.9}, {"guidance": 0}]
)
def test_samples_are_those_of_the_plain_formulation(make_sampler, settings):
    assert torch.equal(make_sampler(**settings)(WANTED), plain_sample(make_sampler(**settings), WANTED))


def test_a_sample_depends_on_its_settings_and_not_on_its_batch(make_sampler):
    together = make_sampler()(WANTED)
    assert torch.equal(together, torch.cat([make_sampler()([one]) for one in WANTED]))
    assert len(together.unique(dim=0)) == 3
    for change in ({"seed": 1}, {"guidance": 0}, {"top_k": 2}, {"top_p": 0.3}, {"refine": "none"}):
        assert not torch.equal(make_sampler(**change)(WANTED), together), change


def test_tokens_are_drawn_in_proportion(make_sampler):
    logits = torch.tensor([0.15, 0.4, 0.05, 0.3, 0.1]).log().expand(1, 17_000, 5)
    tokens, confidence = make_sampler(top_k=4, top_p=0.8).draw(logits, [np.random.default_rng(0)])
    assert (tokens[0].bincount(minlength=5) / 1000).tolist() == pytest.approx([3, 8, 0, 6, 0], rel=0.05)
    torch.testing.assert_close(confidence, torch.tensor([3, 8, 0, 6, 0])[tokens] / 17)


def test_schedules():
    scales = Scales([1, 2, 4])

    def passes(refine, can_refine=True):
        return schedule(Sampling(refine=refine).refine, scales, can_refine=can_refine)

    assert passes("auto") == [(1,), (1, 3), (16,)]
    assert passes("auto", can_refine=False) == passes(None) == passes("Off") == [(1,), (4,), (16,)]
    assert passes("3") == [(1,), (1, 1, 2), (5, 5, 6)]
    assert passes("[[6, 10], [2,2]]") == passes([[2, 2], [6, 10]]) == [(1,), (2, 2), (6, 10)]
    for wrong in ([[1, 1]], [[1, 3], [2, 2]]):
        with pytest.raises(UserError, match=r"grid sizes \[1, 4, 16\]"):
            passes(wrong)
    with pytest.raises(UserError, match="no masked branch"):
        passes(2, can_refine=False)


def test_the_three_outputs_hold_the_same_samples(make_masked, tmp_path):
    loaded = ds_train.load(export_of(make_masked(), tmp_path / "export"))
    asked = {"classes": "[Red Disc, 1]", "per_class": 3}
    assert loaded.predict(out=tmp_path / "all.npz", batch=4, **asked) == [
        {"out": str(tmp_path / "all.npz"), "samples": 6, "classes": 2}
    ]
    samples = np.load(tmp_path / "all.npz")
    assert samples["arr_0"].shape == (6, 16, 16, 3) and samples["arr_0"].dtype == np.uint8
    assert samples["arr_1"].tolist() == [5, 1] * 3

    loaded.predict(out=tmp_path / "files", batch=4, **asked)
    assert len(list((tmp_path / "files").glob("*/*.png"))) == 6
    assert np.array_equal(Image.open(tmp_path / "files" / "1-blue_ring" / "000002.png"), samples["arr_0"][5])
    loaded.predict(out=tmp_path / "grid.PNG", batch=4, **asked)
    assert np.array_equal(
        np.array(Image.open(tmp_path / "grid.PNG"))[-100:-4:6, -100:-4:6], samples["arr_0"][5]
    )

    loaded.predict(out=tmp_path / "all.npz", seed=1, overwrite=True, **asked)
    assert not np.array_equal(np.load(tmp_path / "all.npz")["arr_0"], samples["arr_0"])


def write(classes, **options):
    def draw(wanted):
        return np.zeros((len(wanted), 4, 4, 3), np.uint8)

    return write_samples(draw, classes, PredictOptions(**options), 4, RankTeam(Ranks()))


def test_new_samples_replace_the_old_and_keep_a_users_files(tmp_path):
    write(Classes(2), out=tmp_path, per_class=3)
    (tmp_path / "mine.png").write_text("mine")
    write(Classes(2), out=tmp_path, per_class=1, overwrite=True)
    assert sorted(path.name for path in tmp_path.rglob("*.png")) == ["000000.png", "000000.png", "mine.png"]
    (tmp_path / ".samples").write_text("")  # As the first release left it.
    with pytest.raises(UserError, match="does not list which files are predictions"):
        write(Classes(2), out=tmp_path, overwrite=True)


def test_no_output_replaces_other_files(tmp_path):
    for name in ("grid.png", "all.npz", "files"):
        write(Classes(2), out=tmp_path / name)
        with pytest.raises(UserError, match="overwrite=true"):
            write(Classes(2), out=tmp_path / name)
        write(Classes(2), out=tmp_path / name, overwrite=True)
    with pytest.raises(UserError, match="holds other files"):
        write(Classes(2), out=tmp_path, overwrite=True)
    with pytest.raises(UserError, match="or a folder for single pictures"):
        write(Classes(2), out=tmp_path / "all.npy")
    with pytest.raises(UserError, match="a grid holds at most 1,024"):
        write(Classes(2), out=tmp_path / "large.png", per_class=513)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.npz", "files", "grid.png"]


def test_class_names_stay_inside_the_folder(tmp_path):
    classes = Classes(3, ["../../up", "a/b", "猫\n" * 200])
    write(classes, out=tmp_path / "files", per_class=1)
    write(classes, out=tmp_path / "grid.png", per_class=1)
    assert [path.parent.name[:5] for path in sorted(tmp_path.glob("files/*/*.png"))] == [
        "0-_up",
        "1-a_b",
        "2-猫_猫",
    ]


def test_classes_are_found_by_name_before_number():
    classes = Classes(4, ["10", "2", "Cat", "tench, Tinca tinca"])
    assert [classes.find(word) for word in ("2", 2, "cat", "0")] == [1, 2, 2, 0]
    for text in ('["tench, Tinca tinca", 10]', "['tench, Tinca tinca', 10]"):
        assert [classes.find(word) for word in PredictOptions(classes=text).classes] == [3, 0]
    assert PredictOptions(classes="cat, 2").classes == ("cat", "2")
    with pytest.raises(UserError, match="did you mean 'Cat'"):
        classes.find("cats")
