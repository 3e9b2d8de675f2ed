"""Say which key was meant by an unknown one, or else which keys there are."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

_MIN_LIKENESS = 0.75
_MAX_SUGGESTIONS = 3
# What other trainers call our keys.
_OTHER_NAMES = {
    r"(base_|peak_)?learning_rate": ("optim.lr",),
    r"wd": ("optim.weight_decay",),
    r"per_(device|gpu)_\w*batch\w*|\w*micro_batch_size\w*": ("train.micro_batch",),
    r"(train_)?batch(_size)?|bs|\w*accum\w*": ("train.global_batch", "train.micro_batch"),
    r"(max|num|total)_(train_|training_)?(steps|iters)|iters|iterations": ("train.steps",),
    r"max_(grad_)?norm|\w*grad\w*_clip\w*": ("optim.clip",),
    r"(lr_)?scheduler(_type)?": ("optim.schedule",),
    r"warmup_(steps|iters|epochs)": ("optim.warmup",),
    r"(gradient|activation)_checkpointing": ("train.checkpoint_activations",),
    r"(out|output|save|log)(_dir)?|folder": ("run.dir",),
    r"save_(steps|every|interval|freq\w*)": ("checkpoint.every",),
    r"save_total_limit": ("checkpoint.keep",),
    r"(eval|val)_(steps|every|interval|freq\w*)": ("eval.every",),
    r"log(ging)?_(steps|every|interval|freq\w*)": ("log.every",),
    r"interval|freq(uency)?": ("checkpoint.every", "eval.every", "log.every"),
    r"datasets?": ("data.train",),
    r"r": ("lora.rank",),
    r"bf16|fp16|amp|dtype|mixed_precision": ("precision",),
    r"zero(_stage)?": ("deepspeed",),
}
# These say too little for a key of the same name in another section to be the one that was meant.
_VAGUE = {
    "name",
    "size",
    "type",
    "path",
    "file",
    "max",
    "min",
    "num",
    "mode",
    "train",
    "eval",
    "model",
    "data",
}


def explain_unknown(key: str, known: Sequence[str]) -> str:
    """Finish the message about an unknown dotted key, given the dotted names of all that there are."""
    meant = next(filter(None, _guesses(key.lower().replace("-", "_").lstrip("_"), known)), [])
    if meant:
        return f"did you mean {' or '.join(map(repr, meant[:_MAX_SUGGESTIONS]))}?"
    section = key.rpartition(".")[0]
    while section and not _names_in(section, known):
        section = section.rpartition(".")[0]
    names = ", ".join(_names_in(section, known))
    if section:
        return f"{section} has: {names}"
    return f"choose from: {names}" if names else "there are no keys to set"


def _guesses(key: str, known: Sequence[str]) -> Iterator[list[str]]:
    """Yield the keys that each kind of slip would explain, from the likeliest kind to the least."""
    section, _, name = key.rpartition(".")
    siblings = [other for other in known if _is_typo(section, _section(other))]
    # A key whose name is vague is not looked for outside its section.
    is_vague = name in _VAGUE and bool(_names_in(section, known) and section)
    anywhere = [] if is_vague else known

    yield [other for other in known if other.replace(".", "_") == key.replace(".", "_")]
    yield [other for other in siblings if _name(other) == name]
    for pattern, ours in _OTHER_NAMES.items():
        if re.fullmatch(pattern, name):
            yield [other for other in ours if other in siblings]
            yield [other for other in ours if other in known]
    yield [other for other in anywhere if _name(other) == name and other.startswith(section)]
    yield [other for other in anywhere if _name(other) == name]
    yield _nearest(name, [other for other in siblings if _is_typo(name, _name(other))])
    yield [other for other in siblings if _shares_words(name, _name(other), vague=set())]
    yield _nearest(
        name, [other for other in anywhere if len(name) > 5 and _is_typo(name, _name(other), 0.85)]
    )
    if not (section and siblings):
        yield [other for other in known if _shares_words(name, _name(other), vague=_VAGUE)]


def _is_typo(word: str, right: str, likeness: float = _MIN_LIKENESS) -> bool:
    """Whether two words are the same but for a letter or two, or for the order of their letters."""
    return sorted(word) == sorted(right) or SequenceMatcher(None, word, right).ratio() >= likeness


def _shares_words(name: str, other: str, vague: set[str]) -> bool:
    """Whether one name has all the words of the other, as `num_workers` has those of `workers`."""
    fewer, more = sorted((set(name.split("_")), set(other.split("_"))), key=len)
    return fewer <= more and not fewer <= vague


def _nearest(name: str, keys: Sequence[str]) -> list[str]:
    return sorted(keys, key=lambda key: -SequenceMatcher(None, name, _name(key)).ratio())[:1]


def _names_in(section: str, known: Sequence[str]) -> list[str]:
    """List the keys and sections that lie directly in a section, or at the top level if it is ""."""
    prefix = f"{section}." if section else ""
    inside = (key.removeprefix(prefix) for key in known if key.startswith(prefix))
    return list(dict.fromkeys(key.partition(".")[0] for key in inside))


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _name(key: str) -> str:
    return key.rpartition(".")[2]
