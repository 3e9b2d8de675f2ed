"""Read Ref-YouTube-VOS and Ref-DAVIS17: folders of frames and masks, and `meta_expressions.json`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from data_tools.errors import BadSample, UserError, at_place, placed
from data_tools.media import pictures
from data_tools.packing import media_files
from data_tools.packing.ids_and_classes import Classes, class_name, id_text
from data_tools.packing.media_files import Files
from data_tools.shards.record import BAD_ROW, DAVIS, YOUTUBE, Entry, Record, Skip, Source
from data_tools.sources.referring import windows
from data_tools.util import progress
from data_tools.util.json_stream import sections

_ANNOTATORS = 4
# Objects are a mask's palette indices, where 0 is the background and 255 is ignored.
_LAST_OBJECT = 254

Root = Annotated[
    Path, typer.Argument(help="The folder that holds meta_expressions/ and each split's frames.")
]
Split = Annotated[str, typer.Option(help="Such as train, valid or test.")]
Masks = Annotated[Path | None, typer.Option(help="The masks' folder.", show_default="SPLIT/Annotations")]
Unlabelled = Annotated[bool, typer.Option("--unlabelled", help="Leave the masks out, for a submission.")]


def youtube(
    root: Root,
    split: Split = "train",
    window: windows.Length = 8,
    masks: Masks = None,
    unlabelled: Unlabelled = False,
) -> Source[Any]:
    """Ref-YouTube-VOS, or your own videos in its layout."""
    return _Split(YOUTUBE, root, split, masks, unlabelled).source(window)


def davis(
    root: Root,
    split: Split = "train",
    window: windows.Length = 8,
    masks: Masks = None,
    unlabelled: Unlabelled = False,
) -> Source[Any]:
    """Ref-DAVIS17, in Ref-YouTube-VOS's layout, with four annotators' sentences for each object."""
    return _Split(DAVIS, root, split, masks, unlabelled).source(window)


@dataclass
class _Split:
    """One split of a dataset in Ref-YouTube-VOS's layout."""

    benchmark: str
    root: Path
    name: str
    masks: Path | None
    is_unlabelled: bool

    def source(self, window: int) -> Source[Any]:
        """Check the folders, and return the split as a source with training windows of `window` frames."""
        if not self._sentences_file(self.name).is_file():
            found = sorted(
                path.parent.name for path in self.root.glob("meta_expressions/*/meta_expressions.json")
            )
            hint = (
                f"pass --split with one of: {', '.join(found)}" if found else "name the dataset's top folder"
            )
            raise UserError(f"{self._sentences_file(self.name)}: no such file; {hint}")
        if self.masks and not self.masks.is_dir():
            raise UserError(f"{self.masks}: not a folder")
        self.masks = self.masks or self.root / self.name / "Annotations"
        self.is_unlabelled |= not self.masks.is_dir()
        # Every split is numbered by the training split's categories.
        names = (name for objects in self._categories("train").values() for name in objects.values())
        labels = Classes.choose(names, None, self.root)
        attributes = {"benchmark": self.benchmark, **labels.attributes()}
        return Source(lambda _: self._entries(labels, window), _load, attributes, identify=_identify)

    def _sentences_file(self, split: str) -> Path:
        return self.root / "meta_expressions" / split / "meta_expressions.json"

    def _categories(self, split: str) -> dict[str, dict[str, str]]:
        """Read each object's category from a split's `meta.json`, keyed by video and then by object."""
        file = self.root / split / "meta.json"
        found = {}
        for name, video in _videos(file) if file.is_file() else ():
            with placed(f"{file}, video {name!r}"):
                objects = _objects_under(video, "objects").items()
            found[name] = {
                id_text(key): class_name(about["category"]) for key, about in objects if about.get("category")
            }
        return found

    def _entries(self, labels: Classes, window: int) -> Iterator[Entry[Any] | Skip]:
        """List the split's videos. YouTube-VOS's `valid` also lists the test videos, which are left out."""
        file = self._sentences_file(self.name)
        tests = self._sentences_file("test")
        has_tests = self.benchmark == YOUTUBE and self.name == "valid" and tests.is_file()
        tested = {name for name, _ in _videos(tests)} if has_tests else ()
        categories = self._categories(self.name)
        for name, video in _videos(file):
            place = f"{file}, video {name!r}"
            if name in tested:
                yield Skip("listed under test", place)
                continue
            try:
                entry = self._entry(name, place, video, categories.get(name, {}), labels)
            except BadSample as error:
                entry = Skip(BAD_ROW, at_place(place, error))
            yield entry._replace(ticket=(entry.ticket, window)) if isinstance(entry, Entry) else entry

    def _entry(
        self, name: str, place: str, video: Any, categories: dict[str, str], labels: Classes
    ) -> Entry[Any] | Skip:
        """List one video, with its frames, masks and sentences."""
        sentences = [self._sentence(*pair) for pair in _objects_under(video, "expressions").items()]
        if not sentences:
            return Skip("no sentence", place)
        for sentence in sentences:
            category = categories.get(str(sentence.get("object")))
            if category:
                sentence["category"] = labels.spelling(category)
            if category and labels.label(category) is not None:
                sentence["label"] = labels.label(category)
        if not isinstance(video.get("frames"), list) or not video["frames"]:
            raise BadSample("'frames' must list the names of its frames")
        frames = list(map(id_text, video["frames"]))
        folder = self.root / self.name / "JPEGImages"
        masks = [f"{self.masks}/{name}/{frame}.png" for frame in frames if not self.is_unlabelled]
        return media_files.entry(
            name,
            place,
            {"id": name, "frame_names": frames},
            [f"{folder}/{name}/{frame}.jpg" for frame in frames],
            masks=[mask for mask in masks if _exists(mask)] or masks,  # Often only every fifth frame has one.
            annotations=sentences,
        )

    def _sentence(self, key: str, expression: dict[str, Any]) -> dict[str, Any]:
        """Turn one expression into an annotation. In DAVIS, its id gives its annotator and its object."""
        text = expression.get("exp")
        number = expression.get("obj_id")
        if not isinstance(text, str) or not text.strip():
            raise BadSample(f"expression {key!r} has no sentence in 'exp'")
        sentence: dict[str, Any] = {"caption": text.strip(), "expression": key.strip()}
        if self.benchmark == DAVIS:
            index, sentence["annotator"] = divmod(_number(key, "an expression's id", 0, 9999), _ANNOTATORS)
            number = index + 1 if number is None else number
        if number is not None:
            sentence["object"] = _number(number, f"the 'obj_id' of expression {key!r}", 1, _LAST_OBJECT)
        elif not self.is_unlabelled:
            raise BadSample(f"expression {key!r} has no 'obj_id'; for a submission, pass --unlabelled")
        return sentence


def _exists(path: str) -> bool:
    with suppress(BadSample):
        return bool(media_files.find(path))
    return False


def _videos(file: Path) -> Iterator[tuple[str, Any]]:
    """Stream the name and description of each video in a JSON file."""
    with sections(file) as found:
        section = next((part for part in found if part.name == "videos" and not part.is_list), None)
        if section is None:
            raise UserError(f"{file}: has no 'videos', by name")
        for name, video in section.entries:
            progress.show()
            yield name.strip(), video
        for _ in found:  # A file that is cut short must not pass.
            pass


def _objects_under(video: Any, key: str) -> dict[str, dict[str, Any]]:
    """Return `video[key]`, after checking that it maps ids to JSON objects."""
    found = video.get(key) if isinstance(video, dict) else None
    if not isinstance(found, dict) or not all(isinstance(value, dict) for value in found.values()):
        raise BadSample(f"{key!r} must hold an object for each id")
    return found


def _number(value: Any, what: str, least: int, most: int) -> int:
    text = id_text(value)
    if not text.isdecimal() or len(text) > 9 or not least <= int(text) <= most:
        raise BadSample(f"{what} must be a whole number from {least} to {most}, not {text[:40]!r}")
    return int(text)


def _identify(ticket: tuple[Files, int]) -> Iterator[bytes]:
    return media_files.identify(ticket[0])


def _load(ticket: tuple[Files, int]) -> Record:
    """Load a video's frames and masks, and give each sentence the windows that show its object."""
    files, window = ticket
    record = media_files.load(files)
    objects = []
    if len({pictures.header(payload).size for _, payload in record.frames}) != 1:
        raise BadSample("its frames must be pictures of one size")
    for path, (_, payload) in zip(files.masks, record.masks, strict=True):
        with placed(path):
            objects.append(set(np.flatnonzero(np.bincount(pictures.decode_mask(payload).ravel())).tolist()))
    if objects and not any(
        sentence["object"] in frame for sentence in record.annotations for frame in objects
    ):
        values = sorted(set().union(*objects))[:10]
        raise BadSample(f"no mask shows an object that a sentence names; their palette indices are {values}")
    return windows.with_clips(record, objects, window)
