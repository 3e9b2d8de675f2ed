"""`ds-train predict`: caption videos, answer a question about each, or rank them by a sentence."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import UserError
from ds_train.engines.video_text import videos
from ds_train.engines.video_text.config import PredictOptions
from ds_train.engines.video_text.predictor import Predictor
from ds_train.task import OpenData, Team
from ds_train.toolkit.outputs import check_free, output_file

Row = dict[str, Any]


def predict(predictor: Predictor, options: PredictOptions, open_data: OpenData, team: Team) -> list[Row]:
    """Return the rows to print. Each names a file as its `video`, or a dataset's video by its `id`."""
    # A model whose head classifies cannot rank, so its `text` is a question.
    question = options.question or (options.text if predictor.classes else None)
    is_search = bool(options.text) and not predictor.classes

    def read_all(read: videos.Reader) -> list[tuple[Row, Any]]:
        """Return each video's name with its result."""
        if options.video:
            files = videos.find_files(options.video)
            results = videos.read_files(predictor.model, files, predictor.recipe.inputs, team, read)
            return [({"video": str(file)}, result) for file, result in zip(files, results, strict=True)]
        if not options.data and not predictor.recipe.data.val:
            raise UserError("no videos to look at: pass video=FILE_OR_FOLDER or data=DATASET")
        evaluation = open_data(options.data)
        by_row = videos.read_dataset(predictor.model, evaluation, read)
        samples = evaluation.dataset.samples(by_row, fields_only=True)
        shown = ("id", "caption") if is_search else ("id",)
        return [({key: sample.fields.get(key) for key in shown}, by_row[sample.row]) for sample in samples]

    if is_search:
        return _best_videos(read_all(predictor.matcher([str(options.text)])), options.top)
    if options.options:
        choose = partial(predictor.choices, question=question or "", options=options.options)
        return [name | result for name, result in read_all(choose)]
    if question:
        return [name | result for name, result in read_all(partial(predictor.answers, question=question))]
    if options.out:
        team.once(partial(check_free, options.out, options.overwrite))
    rows = [name | {"caption": caption} for name, caption in read_all(predictor.captions)]
    if options.out:
        team.once(partial(_write_coco_results, rows, options.out))
    return rows


def _best_videos(scored: list[tuple[Row, np.ndarray]], top: int) -> list[Row]:
    """Return a row for each of the `top` videos, best first, given each one's name and its one score."""
    scores = np.concatenate([score for _, score in scored])
    return [
        {"rank": rank, **scored[index][0], "score": round(scores[index].item(), 4)}
        for rank, index in enumerate(np.argsort(-scores, kind="stable")[:top], 1)
    ]


def _write_coco_results(rows: list[Row], out: Path) -> None:
    """Write captions as the COCO caption evaluator reads them. A file's id is its name without the ending."""
    results = [
        {"image_id": Path(row["video"]).stem if "video" in row else row["id"], "caption": row["caption"]}
        for row in rows
    ]
    with output_file(out) as file:
        file.write(json.dumps(results).encode())
