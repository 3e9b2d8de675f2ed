from pathlib import Path

import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from tests.support.datasets import by_id, shard, tar_of, write
from tests.support.helpers import dataset_of, picture

FIELDS = [
    {"id": "007", "label": 1, "score": "0.5", "tags": [{"name": "cat"}, {"name": "dog"}], "ok": True},
    {"id": "7", "label": 10, "score": "10", "tags": [{"name": "dog"}], "note": "A Red Car"},
    {"id": "c", "label": 2, "score": "", "tags": [], "ok": False},
]


@pytest.fixture
def parent(tmp_path):
    frames = [[("jpg", picture((at, frame))) for frame in range(1 + at % 2)] for at in range(3)]
    return dataset_of(
        tmp_path / "all", list(map(Record, FIELDS, frames)), {"classes": ["x"]}, shard_records=1
    )


def subset(*options, source="all", out="out"):
    shard("subset", source, out, *options)
    return Dataset(out)


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        (["label < 10"], ["007", "c"]),
        (["label>=2", "label != 10"], ["c"]),
        (["label == 1.0"], ["007"]),
        (["id = '7'"], ["7"]),
        (["id in 007, c"], ["007", "c"]),
        (["score > 2"], ["7"]),
        (["tags.name = dog"], ["007", "7"]),
        (["tags.name != cat"], ["7", "c"]),
        (["note ~ red car"], ["7"]),
        (["ok = True"], ["007"]),
        (["tags"], ["007", "7"]),
    ],
)
def test_conditions_choose_samples_from_the_same_tars(parent, conditions, kept):
    options = [f"--where={condition}" for condition in conditions]
    dataset = subset(*options)
    assert by_id(dataset) == {name: by_id(parent)[name] for name in kept}
    assert not list(Path("out").glob("*.tar")) and dataset.manifest.attributes == {"classes": ["x"]}
    assert dataset.manifest.fingerprint != parent.manifest.fingerprint and "match" in shard("verify", "out")
    assert by_id(subset(*options, "--invert", out="rest")).keys() == by_id(parent).keys() - set(kept)


def test_an_id_list_and_a_subset_of_a_subset(parent, tmp_path):
    write("ids.txt", '\ufeffid\r\n"007"\r\n\r\n c \r\ngone')
    with pytest.raises(UserError, match=r"ids.txt, line 5: no sample has the id 'gone'"):
        subset("--ids=ids.txt")
    assert sorted(by_id(subset("--ids=ids.txt", "--skip-bad=1"))) == ["007", "c"]
    subset("--where=label=2", source="out", out="inner")
    Path("moved").mkdir()
    for name in ("all", "inner"):
        Path(name).rename(f"moved/{name}")
    assert by_id(Dataset("moved/inner")) == {"c": [picture((2, 0))]}


def test_some_captions_of_a_record_and_some_adopted_samples(tmp_path):
    captions = [{"caption": text} for text in ("a dog", "a cat", "dogs")]
    dataset_of(tmp_path / "all", [Record({"id": "v"}, [("jpg", picture(0))], captions, [0, 1, 2])])
    dogs = subset("--where=caption ~ dog")
    assert [one.fields["caption"] for one in dogs] == ["a dog", "dogs"] and dogs.manifest.records == 1

    tar_of(
        "0.tar",
        {
            f"{'k' * 120}{at}.{name}": data
            for at in range(3)
            for name, data in (("jpg", picture(at)), ("cls", str(at)))
        },
    )
    shard("index", "0.tar", "adopted")
    assert by_id(subset("--where=label=1", source="adopted", out="one")) == {f"{'k' * 120}1": [picture(1)]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "say what to keep"),
        (["--where=lable=1"], "did you mean 'label'"),
        (["--where=label < x"], "compares numbers"),
        (["--where=label ="], "expected FIELD"),
        (["--where=label = 99"], "no sample is left"),
        (["--where=__import__('os').mkdir('ran')"], "no sample has a field"),
    ],
)
def test_mistakes_are_named(parent, options, message):
    with pytest.raises(UserError, match=message):
        subset(*options)
    assert not Path("out").exists() and not Path("ran").exists()
