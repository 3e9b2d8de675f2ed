"""Go on through a stream's epoch with another batch size, using only the rows that it has not yet had."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ds_train.data.order import StreamOrder


@dataclass(frozen=True)
class RebatchedOrder:
    """The order `after`, except in the epoch that the order `before` has begun.

    The rest of that epoch is read lane by lane, followed by the rows that `before` would have left out.
    Each new lane takes a run of those, so it still reads few places at a time. They fill the last steps of
    that epoch in `after`'s numbering, from `first_step` on.

    Attributes:
        taken: The steps that `before` has had, in its own numbering.
    """

    before: "Order"
    taken: int
    after: StreamOrder

    @property
    def size(self) -> int:
        return self.after.size

    @property
    def batch(self) -> int:
        return self.after.batch

    @property
    def lanes(self) -> int:
        return self.after.lanes

    @property
    def seed(self) -> int:
        return self.after.seed

    @property
    def steps_per_epoch(self) -> int:
        return self.after.steps_per_epoch

    @property
    def first_step(self) -> int:
        """The step, from 0, at which this order takes over."""
        return (self._epoch + 1) * self.steps_per_epoch - self._unused // self.batch

    def rows(self, step: int, slots: range) -> list[int]:
        """Return the rows in these slots of the batch, at a step from `first_step` on."""
        if step // self.steps_per_epoch != self._epoch:
            return self.after.rows(step, slots)
        width = self.batch // self.lanes
        lane_rows = self._unused // self.batch * width
        done = (step - self.first_step) * width
        return [self._unused_row(slot // width * lane_rows + done + slot % width) for slot in slots]

    def left_out(self, epoch: int) -> Sequence[int]:
        """Return the rows that do not fill a last batch of this epoch."""
        if epoch != self._epoch:
            return self.after.left_out(epoch)
        places = range(self._unused - self._unused % self.batch, self._unused)
        return [self._unused_row(place) for place in places]

    @property
    def _epoch(self) -> int:
        """The epoch in which the batch changes."""
        return self.taken // self.before.steps_per_epoch

    @property
    def _steps_left(self) -> int:
        """The steps that `before` had left in that epoch."""
        return (self._epoch + 1) * self.before.steps_per_epoch - self.taken

    @cached_property
    def _left_out_before(self) -> Sequence[int]:
        return self.before.left_out(self._epoch)

    @property
    def _unused(self) -> int:
        """The number of rows that the epoch has not had."""
        return self._steps_left * self.before.batch + len(self._left_out_before)

    def _unused_row(self, place: int) -> int:
        """Return one of those rows, by its place among them."""
        width = self.before.batch // self.before.lanes
        lane, within = divmod(place, self._steps_left * width)
        if lane >= self.before.lanes:
            return self._left_out_before[place - self._steps_left * self.before.batch]
        slot = lane * width + within % width
        return self.before.rows(self.taken + within // width, range(slot, slot + 1))[0]


Order = StreamOrder | RebatchedOrder


def continued(before: Order, taken: int, after: StreamOrder) -> tuple[Order, int]:
    """Return the order that follows `taken` steps of `before` with `after`'s batches, and its next step."""
    if not taken:
        return after, 0
    epoch, within = divmod(taken, before.steps_per_epoch)
    is_begun = isinstance(before, RebatchedOrder) and before.first_step == taken and before._epoch == epoch
    if not within and not is_begun:
        return after, epoch * after.steps_per_epoch
    order = RebatchedOrder(before, taken, after)
    return order, order.first_step
