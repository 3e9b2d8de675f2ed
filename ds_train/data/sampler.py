"""Offer ds-train's order of samples to a training loop of your own."""

from collections.abc import Iterator

from data_tools.reader import Dataset
from ds_train.data.order import ORDER_VERSION, StreamOrder
from ds_train.util.seeds import derive_seed


class ResumableSampler:
    """A `batch_sampler` for torch's `DataLoader`, which shuffles as a run does and can start at any step.

    It yields this rank's micro-batches, as lists of rows. One pass goes to the end of the current epoch, and
    the next pass is the next epoch. The global batches are the same on any number of ranks, and memory does
    not grow with the dataset.

    To resume, save the number of optimizer steps with your model and call `set_step`. The sampler has no
    counter to save, since a `DataLoader` takes batches from it well before your loop has used them.

    Example:
        ```python
        sampler = ResumableSampler(dataset, global_batch=256, micro_batch=32, rank=rank, world_size=ranks)
        sampler.set_step(checkpoint["step"])
        loader = DataLoader(dataset.map(prepare), batch_sampler=sampler, num_workers=8)
        ```

    Args:
        dataset: What to draw from.
        global_batch: The samples in an optimizer step, over all ranks.
        micro_batch: The samples in a batch that is yielded. By default, a rank's whole share of a step.
            Give it if the number of ranks may change, as the order depends on it.
        seed: Another seed gives another order.
        rank: This process's rank.
        world_size: The number of ranks.
        group: Draw only this kind of sample, such as `"stills"` or `"clips"`. By default, all of them.

    Attributes:
        steps_per_epoch: The number of whole global batches in the data.
        accumulation: How many micro-batches this rank gets in each step.

    Raises:
        ValueError: If the batch sizes do not divide evenly, or the data does not fill a global batch.
    """

    def __init__(
        self,
        dataset: Dataset,
        global_batch: int,
        micro_batch: int | None = None,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        group: str | None = None,
    ) -> None:
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not one of {world_size} ranks")
        micro_batch = micro_batch or max(1, global_batch // world_size)
        if min(global_batch, micro_batch) < 1 or global_batch % (micro_batch * world_size):
            raise ValueError(
                f"global_batch ({global_batch}) must be a multiple of "
                f"micro_batch ({micro_batch}) × world_size ({world_size})"
            )
        if group and group not in dataset.groups:
            raise ValueError(f"{dataset.path}: has no {group}, only {', '.join(dataset.groups)}")
        self._rows = dataset.groups[group] if group else range(len(dataset))
        if len(self._rows) < global_batch:
            raise ValueError(
                f"{dataset.path}: {len(self._rows)} samples do not fill a batch of {global_batch}"
            )
        order_seed = derive_seed(seed, dataset.manifest.fingerprint, *([group] if group else dataset.groups))
        lanes = global_batch // micro_batch
        self._order = StreamOrder(len(self._rows), global_batch, lanes, order_seed, ORDER_VERSION)
        self._slots = [
            range(lane * micro_batch, (lane + 1) * micro_batch) for lane in range(rank, lanes, world_size)
        ]
        self.steps_per_epoch = self._order.steps_per_epoch
        self.accumulation = len(self._slots)
        self._start = 0

    def set_step(self, step: int) -> None:
        """Start the next pass after `step` optimizer steps, counted from the start of training."""
        self._start = step

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch (from 0), unless `set_step` has chosen a place within it."""
        if epoch != self._start // self.steps_per_epoch:
            self._start = epoch * self.steps_per_epoch

    def __len__(self) -> int:
        """Return the number of micro-batches in the next pass."""
        return len(self._steps()) * self.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the rows of each of this rank's micro-batches, up to the end of the epoch."""
        steps = self._steps()
        for step in steps:
            for slots in self._slots:
                yield [self._rows[position] for position in self._order.rows(step, slots)]
        self._start = steps.stop

    def _steps(self) -> range:
        return range(self._start, (self._start // self.steps_per_epoch + 1) * self.steps_per_epoch)
