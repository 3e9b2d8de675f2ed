"""The `run` keys."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ds_train.config.section import Section
from ds_train.util.field_types import LocalPath, OneOrMore


class Run(Section):
    """The `run` keys: the run's folder, its seed, and when a job stops."""

    dir: LocalPath
    """The run folder. Running the same command again resumes from it."""
    seed: int = 0
    """The seed of the first weights, the order of samples, augmentation and dropout."""
    hooks: Annotated[tuple[str, ...], OneOrMore] = ()
    """Modules whose `after_step`, `after_evaluation` and `after_save` are called during training."""
    stop_after: PositiveInt | None = None
    """The step at which the job saves and exits."""
    max_minutes: PositiveFloat | None = None
    """The time after which the job saves and exits."""
    hang_seconds: PositiveFloat = 600
    """How long training may go without progress."""
    restarts: NonNegativeInt = 3
    """How many times a job starts again from the latest checkpoint after a rank has died or hung."""
    max_nonfinite_steps: PositiveInt = 10
    """How many non-finite steps in a row stop the job."""
    deterministic: bool = False
    """Whether only deterministic GPU kernels are used."""
    tf32: bool = True
    """Whether a GPU's fp32 matrix products and convolutions use TF32. A deterministic run never does."""

    @property
    def allows_tf32(self) -> bool:
        """Whether the run uses TF32."""
        return self.tf32 and not self.deterministic
