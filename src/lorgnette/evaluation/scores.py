"""Exact match and character error rate, each with a 95% confidence interval."""

import json
import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from lorgnette.extraction.schema import Json

_TAIL = 0.025  # on each side of an interval
_RESAMPLES = 2000

Values = NDArray[np.float64]  # one for each document


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Measure(NamedTuple):
    name: str
    estimates: list[Estimate | None]  # one for each candidate
    is_difference: bool = False


def is_match(label: object, answer: object) -> bool:
    """Case, punctuation and inner spaces all count. An empty value and a missing key are null."""
    label = _plain(label)
    answer = _plain(answer)
    if isinstance(label, dict) and isinstance(answer, dict):
        return all(is_match(label.get(key), answer.get(key)) for key in label.keys() | answer)
    if isinstance(label, list) and isinstance(answer, list):
        return len(label) == len(answer) and all(map(is_match, label, answer))
    # A CSV's labels are all text, and so are the answers of an adapter that was trained on one.
    if isinstance(answer, str) and not isinstance(label, str):
        label, answer = answer, label
    if isinstance(label, str) and not isinstance(answer, str | None):
        if isinstance(answer, bool):
            return label.casefold() == str(answer).casefold()
        with suppress(ValueError, RecursionError):
            parsed = json.loads(label)
            return not isinstance(parsed, str) and is_match(parsed, answer)
    return isinstance(label, bool) == isinstance(answer, bool) and label == answer


def field_measures(
    names: Sequence[str], labels: Sequence[Json], answers: Sequence[Sequence[Json]]
) -> list[Measure]:
    """`answers` has those of each candidate, of which the first is the base model."""
    matches = np.array(
        [
            [
                [is_match(label.get(name), answer.get(name)) for name in names]
                for label, answer in zip(labels, its_answers, strict=True)
            ]
            for its_answers in answers
        ],
        dtype=np.float64,
    )  # (candidate, document, field)
    measures = [
        Measure(name, [wilson(int(its[:, index].sum()), len(labels)) for its in matches])
        for index, name in enumerate(names)
    ]
    return measures + _overall("Mean", list(matches.mean(axis=2)), np.ones(len(labels)))


def text_measures(labels: Sequence[str], answers: Sequence[Sequence[str]]) -> list[Measure]:
    """The error rate is all edits over all the labels' characters, so it can be above 100%."""
    plain_labels = list(map(_plain_text, labels))
    edits = [
        np.array(list(map(Levenshtein.distance, plain_labels, map(_plain_text, its))), np.float64)
        for its in answers
    ]
    lengths = np.array([max(1, len(label)) for label in plain_labels], np.float64)
    exact = Measure("Exact match", [wilson(int((its == 0).sum()), len(labels)) for its in edits])
    return [exact, *_overall("Character error rate", edits, lengths)]


def wilson(successes: int, count: int) -> Estimate:
    """Wilson's interval, which stays sound for few documents and near 0 or 100%."""
    z = NormalDist().inv_cdf(1 - _TAIL)
    centre = (successes + z**2 / 2) / (count + z**2)
    spread = z / (count + z**2) * math.sqrt(successes * (count - successes) / count + z**2 / 4)
    return Estimate(successes / count, max(0, centre - spread), min(1, centre + spread))


def _overall(name: str, numerators: list[Values], denominators: Values) -> list[Measure]:
    """Adds the adapters' differences from the base, which are paired by document."""
    measures = [Measure(name, [_bootstrap(its, denominators) for its in numerators])]
    base, *adapters = numerators
    if adapters:
        differences = [_bootstrap(its - base, denominators) for its in adapters]
        measures.append(Measure("Difference from the base", [None, *differences], True))
    return measures


def _bootstrap(numerators: Values, denominators: Values) -> Estimate:
    """Draws whole documents, since the errors within one go together."""
    generator = np.random.default_rng(0)
    ratios = []
    for _ in range(_RESAMPLES):
        drawn = generator.integers(len(numerators), size=len(numerators))
        ratios.append(numerators[drawn].sum() / denominators[drawn].sum())
    low, high = np.quantile(ratios, [_TAIL, 1 - _TAIL])
    return Estimate(float(numerators.sum() / denominators.sum()), float(low), float(high))


def _plain(value: object) -> object:
    if isinstance(value, str):
        value = _plain_text(value)
    if isinstance(value, dict) and all(_plain(item) is None for item in value.values()):
        return None
    return None if value in ("", []) else value


def _plain_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()
