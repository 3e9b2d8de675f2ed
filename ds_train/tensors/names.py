"""Match the names in a weights file to a model's, whichever of the two was wrapped. Needs no torch."""

import re
from collections import Counter
from collections.abc import Collection

# What DistributedDataParallel, torch.compile, FSDP, activation checkpointing and peft add to a name.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))"
    r"(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module"
    r"|base_model\.model|base_layer|original_module|modules_to_save\.\w+)\."
)


def unwrapped(name: str) -> str:
    """Return the name that a tensor had before its model was wrapped."""
    return _WRAPPERS.sub("", name)


def match_names(in_file: Collection[str], in_model: Collection[str]) -> dict[str, str]:
    """Give each of the model's tensors the name that it has in the file, where it has one.

    Equal names match first. The others match once known wrappers are left out, and after the one prefix,
    on either side, that makes most of the file fit.
    """
    equal = {name: name for name in in_model if name in in_file}
    if len(equal) == len(in_model):
        return equal
    stored = {unwrapped(name): name for name in in_file}
    own = {name: unwrapped(name) for name in in_model}
    extra_in_model, extra_in_file = _best_prefixes(stored, set(own.values()))
    wanted = {
        name: extra_in_file + plain.removeprefix(extra_in_model)
        for name, plain in own.items()
        if plain.startswith(extra_in_model)
    }
    return {name: stored[plain] for name, plain in wanted.items() if plain in stored} | equal


def _best_prefixes(in_file: Collection[str], in_model: Collection[str]) -> tuple[str, str]:
    """Find the prefix that only the model's names have, and the one that only the file's have.

    At most one of them is not empty. If two prefixes fit equally well, as a student's and its teacher's do,
    neither is chosen.
    """
    direct = sum(name in in_model for name in in_file)
    if 2 * direct > len(in_file):
        return "", ""
    votes = Counter({(prefix, ""): count for prefix, count in _prefixes(in_model, in_file).items()})
    votes.update({("", prefix): count for prefix, count in _prefixes(in_file, in_model).items()})
    best = max(votes, key=votes.__getitem__, default=("", ""))
    most = votes.pop(best, 0)
    is_clear = most > max([direct, *votes.values()]) and 2 * most > min(len(in_file), len(in_model))
    return best if is_clear else ("", "")


def _prefixes(longer: Collection[str], shorter: Collection[str]) -> Counter[str]:
    """Count, for each prefix, the names in `longer` that are that prefix and a name in `shorter`."""
    cuts = ((name, dot.end()) for name in longer for dot in re.finditer(r"\.", name))
    return Counter(name[:cut] for name, cut in cuts if name[cut:] in shorter)
