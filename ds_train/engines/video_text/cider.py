"""Score captions by CIDEr-D (Vedantam et al., arXiv 1411.5726), as the COCO caption evaluator does."""

import math
import re
from collections import Counter
from collections.abc import Sequence

Ngram = tuple[str, ...]

_ORDERS = (1, 2, 3, 4)
# The deviation, in words, of the Gaussian penalty on a difference in length.
_SIGMA = 6.0
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_TWO_WORDS = re.compile(r"\b(can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b)|lem(?=me\b)|gim(?=me\b))")
_CONTRACTION = re.compile(r"(?<=\w)(n't|'(?:s|m|d|ll|re|ve))\b")
_TOKEN = re.compile(
    r"""
      (?:[a-z]\.){2,}(?!\w)                           # u.s.
    | (?:mr|mrs|ms|dr|st|mt|jr|sr|ave|blvd|rd|sq|ft|vs|etc|inc|co|corp|ltd)\.(?!\w)
    | '(?:s|m|d|ll|re|ve|em|n'|\d0s)(?!\w) | n't\b    # the second half of a contraction
    | \d+(?:[,:.]\d+)+(?:-\w+)*                       # 1,000 and 10:30
    | (?:[odl]'(?=\w\w))?\w+(?:[-/]\w+|\.[a-z]\w*)*   # o'clock, t-shirt, and/or, example.com
    | [?!]{2,}
    | [^\w\s.,:;?!'"`\u2018\u201c\u201d\u2026\u2013\u2014-]  # a symbol or a bracket
    """,
    re.VERBOSE,
)


def treebank_words(caption: str) -> list[str]:
    """Split a caption into lower-case words by the Penn Treebank's rules, and drop the punctuation."""
    text = _TWO_WORDS.sub(r"\1 ", caption.lower().replace("\u2019", "'"))
    return [_BRACKETS.get(word, word) for word in _TOKEN.findall(_CONTRACTION.sub(r" \1", text))]


def cider_d(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Compute the mean CIDEr-D of captions, on the evaluator's scale of 0 to 10.

    An n-gram weighs less the more videos have it in their references, so the score depends on the whole set.

    Args:
        captions: One for each video.
        references: Each video's true captions, one or more.
    """
    truths = [[_ngrams(reference) for reference in of_video] for of_video in references]
    videos_with = Counter(ngram for of_video in truths for ngram in set().union(*of_video))

    def tf_idf(counts: Counter[Ngram]) -> dict[Ngram, float]:
        return {
            ngram: count * math.log(len(truths) / max(1, videos_with[ngram]))
            for ngram, count in counts.items()
        }

    scores = []
    for caption, of_video in zip(captions, truths, strict=True):
        counts = _ngrams(caption)
        weights = tf_idf(counts)
        similarities = [
            _clipped_cosine(weights, tf_idf(truth), order) * _length_penalty(counts, truth)
            for truth in of_video
            for order in _ORDERS
        ]
        scores.append(10 * math.fsum(similarities) / len(similarities))
    return math.fsum(scores) / len(scores)


def _ngrams(caption: str) -> Counter[Ngram]:
    words = treebank_words(caption)
    return Counter(tuple(words[at : at + order]) for order in _ORDERS for at in range(len(words) - order + 1))


def _clipped_cosine(caption: dict[Ngram, float], truth: dict[Ngram, float], order: int) -> float:
    """Compare the n-grams of one order. Saying one more often than the reference does earns nothing."""
    caption, truth = (
        {ngram: weight for ngram, weight in weights.items() if len(ngram) == order}
        for weights in (caption, truth)
    )
    product = math.fsum(min(caption.get(ngram, 0.0), weight) * weight for ngram, weight in truth.items())
    return product / (math.hypot(*caption.values()) * math.hypot(*truth.values())) if product else 0.0


def _length_penalty(caption: Counter[Ngram], truth: Counter[Ngram]) -> float:
    words = [sum(count for ngram, count in counts.items() if len(ngram) == 1) for counts in (caption, truth)]
    return math.exp(-((words[0] - words[1]) ** 2) / (2 * _SIGMA**2))
