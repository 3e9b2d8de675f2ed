"""Find the parameters that stage 0's master weights and optimizer state belong to, as it saves no names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ds_train.checkpoint.zero.state import Group, ParameterState, options_of, split_state
from ds_train.tensors.floats import convert, widen
from ds_train.tensors.stored import StoredTensor

_COMPARED_VALUES = 1024
# Whether the named parameter can lie at this position in a group, and the room that it would take there.
_Fits = Callable[[str, int], bool]
_Room = Callable[[str], int]


class WholeGroups:
    """The master weights and optimizer state of a stage 0 checkpoint, by parameter name.

    A 16-bit weight is its master, rounded, which identifies the master. In fp32, only the moments' shapes can
    identify them. Where several parameters fit, a group is taken to follow the model's order. If that still
    leaves a choice, the parameter keeps its working weights, and the optimizer's state cannot be used.

    Args:
        model: The content of the model's file.
        parameters: The working weights, without buffers or the further names of tied ones.

    Attributes:
        unnamed: How many groups have state that could not be given to a parameter.
    """

    def __init__(self, model: dict[str, Any], parameters: Mapping[str, StoredTensor]) -> None:
        self._parameters = parameters
        self._wrapper = model.get("optimizer") or {}
        self._optimizer = self._wrapper.get("optimizer_state_dict", self._wrapper)
        # A fused optimizer sees one flat tensor per group.
        self._is_fused = "fp32_groups_flat" in self._wrapper
        self.masters: dict[str, StoredTensor] = {}
        self.unnamed = 0
        self._places: list[dict[str, int]] = []
        for index, group in enumerate(self._optimizer.get("param_groups", ())):
            self._places.append(self._name_group(index, group, model.get("parameter_names")))

    def _name_group(self, index: int, group: dict[str, Any], given: list[list[str]] | None) -> dict[str, int]:
        """Find the parameters of one group, and add their masters to `masters`.

        Args:
            index: The group's position in `param_groups`.
            group: Its entry there.
            given: The names in each group, if the program saved them.

        Returns:
            Each parameter's position: among the group's values if it is fused, and otherwise its tensors.
        """
        known = given[index] if given else group.get("param_names", [])
        known = known if set(known) <= self._parameters.keys() else []
        if self._is_fused:
            flat = self._wrapper["fp32_groups_flat"][index]
            *starts, end = accumulate(map(self._size, known), initial=0)
            places = dict(zip(known, starts, strict=True))
            if end != flat.size:
                places = self._unambiguous_places(flat.size, partial(self._rounds_to, flat), self._size)
            for name, start in places.items():
                self.masters[name] = flat.part(start, self._size(name)).reshape(*self._parameters[name].shape)
            return places
        masters = self._wrapper["fp32_groups"][index] if "fp32_groups" in self._wrapper else None
        states = [self._optimizer["state"].get(key, {}) for key in group["params"]]

        def fits(name: str, position: int) -> bool:
            shape = self._parameters[name].shape
            if masters:
                return masters[position].shape == shape and self._rounds_to(masters[position], name, 0)
            tensors = (value for value in states[position].values() if isinstance(value, StoredTensor))
            return max((tensor.shape for tensor in tensors), default=shape) == shape

        if len(known) == len(states):
            places = {name: place for place, name in enumerate(known)}
        else:
            places = self._unambiguous_places(len(states), fits, lambda _: 1)
        if masters:
            self.masters |= {name: masters[place] for name, place in places.items()}
        return places

    def _size(self, name: str) -> int:
        return self._parameters[name].size

    def _rounds_to(self, masters: StoredTensor, name: str, start: int) -> bool:
        """Whether the masters from `start` on round to this parameter, judging by both of its ends."""
        weight = self._parameters[name]
        count = min(weight.size, _COMPARED_VALUES)
        for first in (0, weight.size - count):
            with np.errstate(all="ignore"):
                rounded = convert(masters.read(start + first, start + first + count), weight.dtype)
            if not np.array_equal(widen(rounded), weight.read(first, first + count), equal_nan=True):
                return False
        return True

    def _unambiguous_places(self, length: int, fits: _Fits, room: _Room) -> dict[str, int]:
        """Fill a group from each end in turn, and return the places on which both fillings agree."""
        taken = set().union(*self._places)
        names = [name for name in self._parameters if name not in taken]
        forward = dict(_fill_group(names, length, fits, room, backward=False))
        backward = dict(_fill_group(names[::-1], length, fits, room, backward=True))
        places = {name: place for name, place in forward.items() if backward.get(name) == place}
        self.unnamed += sum(map(room, places)) < length
        return places

    def groups(self) -> Iterator[Group]:
        """Yield the optimizer's groups, or raise ValueError if some state has no certain owner."""
        if self.unnamed:
            raise ValueError(
                "stage 0 saves no names with the optimizer's state, and several parameters fit it; "
                "save it with client_state={'parameter_names': [[names of group 0], ...]}"
            )
        for group, places in zip(self._optimizer.get("param_groups", ()), self._places, strict=True):
            yield Group(options_of(group), {name: self._state(group, name, places[name]) for name in places})

    def _state(self, group: dict[str, Any], name: str, place: int) -> ParameterState:
        """Return the optimizer's state of the parameter at this place in a group."""
        weight = self._parameters[name]
        index, start = (0, place) if self._is_fused else (place, 0)

        def cut(ranks: list[StoredTensor]) -> StoredTensor:
            return ranks[0].part(start, weight.size).reshape(*weight.shape)

        return split_state(
            [self._optimizer["state"].get(group["params"][index], {})], group, cut, is_scalar=not weight.shape
        )


def _fill_group(
    names: Sequence[str], length: int, fits: _Fits, room: _Room, *, backward: bool
) -> Iterator[tuple[str, int]]:
    """Fill a group from one end, each time with the next parameter in `names` that fits."""
    waiting = list(names)
    used = 0
    while used < length:
        for index, name in enumerate(waiting):
            place = length - used - room(name) if backward else used
            if room(name) <= length - used and fits(name, place):
                yield name, place
                # Those passed over go last: a group need not follow the model's order.
                waiting = waiting[index + 1 :] + waiting[:index]
                used += room(name)
                break
        else:
            return
