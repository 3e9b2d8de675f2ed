"""Draw a few validation clips, each beside its true texts and what the model says of it."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from data_tools.errors import BadSample
from data_tools.reader import Sample
from ds_train.engines.video_text import fields
from ds_train.engines.video_text.config import FRAMES_ONLY, Kind
from ds_train.engines.video_text.predictor import Predictor
from ds_train.task import Batch, Context, Evaluation
from ds_train.toolkit.text import text_field

# In pixels.
_FRAME = 112
_GAP = 4
_TEXT_WIDTH = 640
_LINE = 18
# The most letters in a line.
_LETTERS = 90


def preview(predictor: Predictor, evaluation: Evaluation, count: int) -> np.ndarray | None:
    """Draw `count` samples as uint8 [height, width, 3], or return None if none of them decodes."""
    dataset = evaluation.dataset
    kinds = predictor.recipe.objectives_of(predictor.recipe.group_in(dataset))

    def encode(batch: Batch) -> list[tuple[np.ndarray, Tensor]]:
        first_clips = [clips[0].cpu().numpy() for clips in batch["frames"].split(batch["clip_counts"])]
        return list(zip(first_clips, predictor.model.encode_video(batch).cpu(), strict=True))

    parts = evaluation.map(encode, dataset.spread(count), Context(False, FRAMES_ONLY))
    shown = {row: result for rows, results in parts for row, result in zip(rows, results, strict=True)}
    captions = [text_field(dataset[row], "caption") for row in shown]
    device = next(predictor.model.parameters()).device
    rows = []
    for row, (frames, video) in shown.items():
        try:
            lines = list(_lines(predictor, kinds, dataset[row], video[None].to(device), captions))
        except BadSample as error:
            lines = [str(error)]
        rows.append((frames, lines))
    return _draw(rows) if rows else None


def _lines(
    predictor: Predictor, kinds: Sequence[Kind], sample: Sample, video: Tensor, captions: Sequence[str]
) -> Iterator[str]:
    """Yield a sample's true texts and the model's, given its tokens as [1, tokens, width]."""
    question = text_field(sample, "question")
    if {"pretrain", "retrieval", "caption"}.intersection(kinds):
        yield f"true caption: {fields.required_text(sample, 'caption')}"
    if "caption" in kinds:
        yield f"written: {predictor.captions(video)[0]}"
    if "pretrain" in kinds or "retrieval" in kinds:
        (scores,) = predictor.matcher(captions)(video)
        yield f"best match here: {captions[int(scores.argmax())]}"
    if "qa" in kinds or "open-qa" in kinds:
        (result,) = predictor.answers(video, question)
        yield f"answers: {result['answer']} (true: {fields.answer_of(sample)}) to: {question}"
    if "choice" in kinds or "choice-by-matching" in kinds:
        options = fields.options_of(sample)
        right = options[fields.right_option(sample)]
        (result,) = predictor.choices(video, question, options)
        yield f"chooses: {result['answer']} (true: {right}) of: {', '.join(options)}"


def _draw(rows: Sequence[tuple[np.ndarray, list[str]]]) -> np.ndarray:
    """Draw each row's frames, uint8 [frames, size, size, 3], with its lines of text to their right."""
    font = ImageFont.load_default(14)
    left = _GAP + max(len(frames) for frames, _ in rows) * (_FRAME + _GAP)
    page = Image.new("RGB", (left + _TEXT_WIDTH, _GAP + len(rows) * (_FRAME + _GAP)), "white")
    for row, (frames, lines) in enumerate(rows):
        top = _GAP + row * (_FRAME + _GAP)
        for column, frame in enumerate(frames):
            page.paste(
                Image.fromarray(frame).resize((_FRAME, _FRAME)), (_GAP + column * (_FRAME + _GAP), top)
            )
        for number, line in enumerate(lines):
            text = textwrap.shorten(line.encode(errors="replace").decode(), _LETTERS)
            ImageDraw.Draw(page).text((left + _GAP, top + number * _LINE), text, "black", font)
    return np.asarray(page)
