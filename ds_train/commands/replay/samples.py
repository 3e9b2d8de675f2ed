"""List a step's samples, from the run's order alone. It takes as long at any step, and needs no model."""

from contextlib import suppress
from typing import Any

from data_tools.errors import BadSample
from data_tools.reader import Dataset
from data_tools.secrets import hide_all
from ds_train.commands.replay.stored_run import StoredRun
from ds_train.data.mixture import Mixture
from ds_train.modeling.building import make_engine
from ds_train.recipe.registry import engine_type
from ds_train.task import Engine


def list_samples(stored: StoredRun, step: int) -> list[dict[str, Any]]:
    """Return a record for each sample of a step, as `ds-shard preview` reads them."""
    run = stored.run
    engine = None
    kind = engine_type(run.recipe)
    if kind.training_rows is not Engine.training_rows:  # Other engines need not be made.
        engine = make_engine(kind, run.recipe, run.assets)
        engine.start_training(list(run.train.values()))
    rows_of = engine.training_rows if engine else None
    mixture = Mixture(run.recipe, run.train, stored.state.mixture_start, rows_of, stored.state.order_version)
    stored.check_step(step, mixture.total_steps)
    return samples_of(mixture, step, engine)


def samples_of(mixture: Mixture, step: int, engine: Engine[Any] | None) -> list[dict[str, Any]]:
    """Describe each row that a step uses, in the order of its micro-batches."""
    stream, stream_step = mixture.draw(step)
    return [
        {"step": step, "micro_batch": index, **_describe(mixture.datasets[pick.dataset], row)}
        for index in range(mixture.recipe.train.micro_batches)
        for pick in stream.picks(stream_step, index)
        for row in (engine.rows_with(mixture.datasets[pick.dataset], pick.row) if engine else [pick.row])
    ]


def _describe(dataset: Dataset, row: int) -> dict[str, Any]:
    """Say where a sample is stored, with its id if that can be read. No URL keeps its secrets."""
    sample = dataset[row]
    sample_id = None
    with suppress(BadSample):
        sample_id = sample.fields.get("id")
    place = {"dataset": str(dataset.path), "content": dataset.manifest.fingerprint, **sample.locate()}
    return {"id": sample_id, **hide_all(place)}
