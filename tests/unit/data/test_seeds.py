"""What each of a step's random draws depends on."""

from ds_train.data.loader import step_jobs
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import Run
from tests.support.toy_config import toy_recipe


def jobs_of(clips, folder, seed):
    """The micro-batches of the first five steps."""
    recipe = toy_recipe(clips, folder, run={"seed": seed})
    mixture = Mixture(recipe, Run(recipe).train)
    return [job for step in range(1, 6) for job in step_jobs(mixture, step, Ranks())]


def test_every_micro_batch_of_every_step_has_its_own_dropout(clips, tmp_path):
    assert len({job.seed for job in jobs_of(clips, tmp_path, 0)}) == 5 * 3


def test_the_runs_seed_changes_order_augmentation_and_dropout(clips, tmp_path):
    for first, second in zip(jobs_of(clips, tmp_path, 0), jobs_of(clips, tmp_path, 1), strict=True):
        assert first.picks != second.picks
        assert first.sample_seed != second.sample_seed
        assert first.seed != second.seed
