"""Scores, submissions and predictions."""

import json
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ds_train
from data_tools.errors import UserError
from data_tools.media.videos import Video
from ds_train.checkpoint.saved import SavedModel
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_seg import metrics, still_metrics
from ds_train.engines.video_seg.scenes import Scene
from ds_train.engines.video_seg.segmenter import Segmenter, likeliest
from ds_train.inference import evaluate_saved, predict_saved
from tests.support import referring
from tests.support.datasets import files_in, pack, video, write
from tests.support.engines import lively_model
from tests.support.helpers import picture
from tests.support.referring import objects_at, read_mask

pytestmark = pytest.mark.usefixtures("blotchy")


@pytest.fixture
def blotchy(monkeypatch, tmp_path):
    """Untrained masks are all or nothing, which would hide most mistakes."""
    from ds_train.engines.video_seg import losses, segmenter
    from ds_train.engines.video_seg.networks import mask_head

    def centred(*arguments):
        logits = mask_head.mask_logits(*arguments)
        return logits - logits.mean(dim=(-2, -1), keepdim=True)

    for module in (losses, segmenter):
        monkeypatch.setattr(module, "mask_logits", centred)
    monkeypatch.chdir(tmp_path)


def scores(export, dataset, *settings):
    return evaluate_saved(SavedModel.find(export), [f"data.val={dataset.path}", *settings], Ranks())["out"]


def predict(export, *arguments):
    return predict_saved(SavedModel.find(export), arguments, Ranks())


def j_and_f(pairs):
    return 100 * np.mean(
        [(metrics.region_similarity(*pair), metrics.boundary_accuracy(*pair)) for pair in pairs], axis=0
    )


def test_youtube_scores_are_those_of_the_submitted_masks(export, tmp_path):
    lengths = {"a": 5, "b": 1, "c": 9}
    referring.expressions(tmp_path, "train", lengths)
    dataset = pack("ref-youtube-vos", tmp_path)
    assert predict(export, "data=out", "out=sent")[0]["masks"] == 30
    with zipfile.ZipFile("sent/submission.zip") as archive:
        found = {name: read_mask(archive.open(name)) for name in archive.namelist()}
    assert set(np.unique(list(found.values()))) == {0, 255}
    objects = [
        j_and_f(
            (found.pop(f"Annotations/{name}/{said}/{5 * at:05d}.png") > 0, objects_at(at) == said + 1)
            for at in range(length)
        )
        for name, length in lengths.items()
        for said in range(2)
    ]
    result = scores(export, dataset)
    assert not found and [result["j"], result["f"]] == pytest.approx(np.mean(objects, axis=0))
    assert 0 < result["j_and_f"] == pytest.approx(np.mean(objects))
    assert scores(export, dataset, "inference.layer=first")["j"] != result["j"]


def test_an_unlabelled_split_is_only_submitted(export, tmp_path):
    referring.expressions(tmp_path, "valid", {"a": 2}, labelled=False)
    dataset = pack("ref-youtube-vos", tmp_path, "--split=valid")
    with pytest.raises(UserError, match=r"has no masks.*predict.*--val"):
        scores(export, dataset)
    assert predict(export, "data=out") == [{"out": str(tmp_path / "segmentation"), "masks": 4}]


def test_davis_writes_a_palette_mask_for_each_annotator(export, tmp_path):
    referring.expressions(tmp_path, "valid", {"bike": 4}, sentences=8, davis=True)
    dataset = pack("ref-davis", tmp_path, "--split=valid")
    predict(export, "data=out", "out=sent")
    assert Image.open("sent/anno_3/bike/00003.png").getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]
    objects = [
        j_and_f(
            (read_mask(f"sent/anno_{annotator}/bike/{at:05d}.png") == number, objects_at(at) == number)
            for at in range(4)
        )
        for annotator in range(4)
        for number in (1, 2)
    ]
    result = scores(export, dataset)
    assert (
        0 < result["j_and_f"] == pytest.approx(np.mean(objects))
        and result["reassigned/j_and_f"] >= result["j_and_f"]
    )


def test_davis_ignores_void_and_can_reassign_objects():
    true = objects_at(0)
    swapped = np.choose(true, [0, 2, 1])
    true[14:18], swapped[14:18] = 255, 1
    whole = Scene(
        None, true.shape, [0, 1], [{"object": number, "annotator": 0} for number in (1, 2)], None, []
    )
    result = metrics.summarize(metrics.score_annotators(whole, [{0: swapped}], [true]))
    assert (result["j_and_f"], result["reassigned/j_and_f"]) == (0, 100)
    assert likeliest(torch.tensor([[[-1.0, 0, 1, 3]], [[-2, -1, 2, 2]]])).tolist() == [[0, 1, 2, 1]]


def direct_ap(truth, results):
    truth = COCO(truth)
    evaluator = COCOeval(truth, truth.loadRes(results), "segm")
    evaluator.params.useCats = 0
    for stage in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        stage()
    return 100 * evaluator.stats[:3]


@pytest.mark.parametrize("layout", ["jhmdb", "refcoco"])
def test_picture_scores_are_those_of_the_written_results(export, tmp_path, monkeypatch, layout):
    candidates = Segmenter.candidates

    def partly_right(self, picture):
        """The model's masks and scores, with more or less of the truth mixed in."""
        rng = np.random.default_rng(picture.rows)
        for (masks, chances), true in zip(candidates(self, picture), picture.masks, strict=True):
            yield (
                np.where(rng.random(masks.shape) < rng.random((len(masks), 1, 1)) ** 2 / 3, masks, true),
                chances,
            )

    monkeypatch.setattr(Segmenter, "candidates", partly_right)
    file = getattr(referring, layout)(tmp_path)
    result = scores(export, pack(layout, file if layout == "refcoco" else tmp_path))
    predict(export, "data=out", "out=sent")
    assert 0 < result["ap"] < 100
    assert [result[key] for key in ("ap", "ap50", "ap75")] == pytest.approx(
        direct_ap("sent/truth.json", "sent/results.json")
    )

    results, truth = (
        json.loads((tmp_path / "sent" / f"{name}.json").read_text()) for name in ("results", "truth")
    )
    assert len(truth["images"]) == 6 and len(results) == 6 * 3
    results.sort(key=lambda one: -one["score"])
    best = {one["image_id"]: one["segmentation"] for one in reversed(results)}
    ious = np.ravel(
        [coco_mask.iou([best[one["image_id"]]], [one["segmentation"]], [0]) for one in truth["annotations"]]
    )
    assert (result["mean_iou"], result["p@0.7"]) == pytest.approx(
        (100 * ious.mean(), 100 * (ious > 0.7).mean())
    )


def test_overall_iou_weighs_objects_by_size_and_precision_is_strict():
    true = [np.arange(100).reshape(10, 10) < size for size in (10, 80)]
    segmenter = SimpleNamespace(
        candidates=lambda _: [(true[0][None] & (np.arange(10) < 5), [0.9]), (true[1][None], [0.8])]
    )
    result = still_metrics.summarize(
        still_metrics.answer_sentences(segmenter, Scene(None, (10, 10), [0, 1], [{}, {}], None, true))
    )
    assert [result[key] for key in ("overall_iou", "mean_iou", "p@0.5")] == pytest.approx([8500 / 90, 75, 50])


def test_a_video_and_its_frames_give_the_same_masks_with_one_backbone_pass_per_chunk(export):
    loaded, passes, content = ds_train.load(export), [], video(40)
    loaded.model.backbone.patch_embed.register_forward_hook(
        lambda _, __, output: passes.append(output.shape[1])
    )
    rows = loaded.predict(
        video=write("clip.MP4", content), text=["the RED star", "a square, moving"], out="one"
    )
    assert passes == [36, 4] and [(row["text"], row["frames"]) for row in rows] == [
        ("the RED star", 40),
        ("a square, moving", 40),
    ]
    overlay = Video(files_in("one")["overlay.mp4"])
    assert (len(overlay), overlay.size) == (40, (64, 48))

    for at, pixels in enumerate(Video(content).frames(range(40))):
        Image.fromarray(pixels).save(write(f"frames/{at}.png", ""))
    predict(export, "video=frames", "text=the red star", "out=two")
    assert files_in("two/masks/1") == files_in("one/masks/1") != files_in("one/masks/2")
    assert set(np.unique(read_mask("two/masks/1/00039.png"))) == {0, 255}


def test_a_folders_pictures_are_segmented_one_by_one_at_their_own_sizes(export, tmp_path):
    loaded, texts = ds_train.load(export), ["the red star", "a square"]
    for at, name in enumerate(["a.jpg", "a.PNG", "more/b.v2.jpg", ".hidden.jpg"]):
        write(f"in/{name}", picture(at, (40 + 9 * at, 32)))
    rows = loaded.predict(image="in", text=texts, out="out")
    names = ["a.PNG.png", "a.jpg.png", "more/b.v2.png"]
    assert [row["mask"] for row in rows] == [
        f"{tmp_path}/out/masks/{at}/{name}" for name in names for at in (1, 2)
    ]
    assert all(0 < row["pixels"] == (read_mask(row["mask"]) > 0).sum() for row in rows)
    assert [Image.open(f"out/overlays/{name}").width for name in names] == [49, 40, 58]
    loaded.predict(image="in/more/b.v2.jpg", text=texts, out="one")
    loaded.predict(video="in/more/b.v2.jpg", text=texts, out="clip")
    masks = ["out/masks/2/more/b.v2.png", "one/masks/2/b.v2.png", "clip/masks/2/00000.png"]
    assert all(np.array_equal(read_mask(masks[0]), read_mask(path)) for path in masks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["image=cut.mp4", "text=it"], "cut.mp4: "),
        (["video=clip.mp4"], "with text="),
        (["video=clip.mp4", 'text=[it, " "]'], "a sentence in text is empty"),
        (["video=cut.mp4", "text=it"], "cut.mp4: "),
        (["video=frames", "text=it"], "1.jpg: is 41×32, but .*0.jpg is 40×32"),
        (["video=clip.mp4", "text=it", "out=frames", "overwrite=true"], "holds other files"),
    ],
)
def test_bad_requests_write_nothing(export, tmp_path, arguments, message):
    write("cut.mp4", write("clip.mp4", video(24, movflags="frag_keyframe")).read_bytes()[:-300])
    for at in range(2):
        write(f"frames/{at}.jpg", picture(at, (40 + at, 32)))
    before = files_in(tmp_path)
    with pytest.raises(UserError, match=message):
        predict(export, *arguments)
    assert files_in(tmp_path) == before


@torch.no_grad()
def test_a_sentence_s_masks_do_not_depend_on_the_others(engine):
    segmenter = engine.segmenter(lively_model(engine))
    frames = np.random.default_rng(0).integers(0, 256, (3, 42, 56, 3), np.uint8)
    alone, among = (
        torch.stack(list(segmenter.logits(frames, said, (9, 7))))
        for said in (["the star"], ["red", "the star"])
    )
    assert torch.equal(alone[:, 0], among[:, 1]) and not torch.equal(alone[:, 0], among[:, 0])
