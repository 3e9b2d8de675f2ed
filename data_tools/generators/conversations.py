"""Generate short text conversations whose answers can only be found by reading the question.

A hash of each question assigns it to one split, so no held-out question is ever trained on.
"""

import random
import zlib
from functools import partial

from data_tools.generators import drawing
from data_tools.shards.record import Record, Source

COLOURS = ("red", "green", "blue", "yellow", "black", "white", "pink", "brown")
THINGS = ("cup", "hat", "box", "pen", "car", "door", "ball", "lamp", "book", "kite", "sock", "boat")
NUMBERS = ("one", "two", "three", "four", "five", "six")
PLAIN_SYSTEM = "You are a helpful assistant."
CAPITALS_SYSTEM = "Answer in capital letters."
# The least and the most text in a conversation, in bytes.
MIN_BYTES = 60
MAX_BYTES = 300
# One question in this many is kept for the held-out split.
_HELD_OUT_EVERY = 8


def source(split: str, count: int, seed: int) -> Source[str]:
    """Return a source of `count` conversations."""
    return drawing.numbered_source(make_conversation, split, count, seed, record_bytes=1024)


def make_conversation(name: str) -> Record:
    """Write one to three questions with their answers, sometimes after a system message."""
    rng = random.Random(name)
    exchange = partial(_exchange, rng, is_held_out=not name.startswith("train"))
    while True:
        system = rng.choice([None, None, PLAIN_SYSTEM, CAPITALS_SYSTEM])
        messages = [{"role": "system", "content": system}] if system else []
        for _ in range(rng.choice([1, 1, 2, 3])):
            question, answer = exchange()
            if system == CAPITALS_SYSTEM:
                answer = answer.upper()
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        if MIN_BYTES <= sum(len(message["content"]) for message in messages) <= MAX_BYTES:
            return Record({"id": name, "messages": messages}, [])


def _exchange(rng: random.Random, *, is_held_out: bool) -> tuple[str, str]:
    """Return a question of a random kind that belongs to the split, and its answer."""
    ask = rng.choice([_ask_colour, _ask_count, _ask_spelling])
    while True:
        question, answer = ask(rng)
        if (zlib.crc32(question.encode()) % _HELD_OUT_EVERY == 0) == is_held_out:
            return question, answer


def _ask_colour(rng: random.Random) -> tuple[str, str]:
    """Describe two or three things, and ask for the colour of one."""
    things = rng.sample(THINGS, rng.randint(2, 3))
    colours = dict(zip(things, rng.sample(COLOURS, len(things)), strict=True))
    scene = " and ".join(f"a {colour} {thing}" for thing, colour in colours.items())
    asked = rng.choice(things)
    return f"I have {scene}. What colour is the {asked}?", f"The {asked} is {colours[asked]}."


def _ask_count(rng: random.Random) -> tuple[str, str]:
    """List a few things, and ask how often one of them occurs."""
    things = rng.choices(rng.sample(THINGS, 2), k=rng.randint(3, len(NUMBERS)))
    asked = rng.choice(things)
    number = NUMBERS[things.count(asked) - 1]
    return f"Count the word {asked} in: {' '.join(things)}", f"I count {number} of {asked}."


def _ask_spelling(rng: random.Random) -> tuple[str, str]:
    """Make up a word of two or three syllables, and ask for it backwards."""
    word = "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3)))
    return f"Spell the word {word} backwards.", f"Backwards, {word} is {word[::-1]}."
