"""Restores the ligatures that a font draws but names wrongly, as in "Paciic" for "Pacific"."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from lorgnette.documents.reconcile.tokens import keys_of
from lorgnette.documents.sources.text_layer import Word

_LIGATURE = re.compile("ffi|ffl|tti|f[filt]|t[it]")
_LETTERS = re.compile("[A-Za-z]+")
# A stray sign may stand for the ligature, but only between two letters.
_SPELLING = re.compile(r"[A-Za-z]+(?:[^A-Za-z\s'\u2019./-][A-Za-z]+)?")
_STRAY_SIGN = re.compile("[^A-Za-z]")
_SHORTEST_WORD = 4


def with_ligatures(words: Sequence[Word], models_text: str) -> list[Word]:
    """A word takes the model's spelling only if its font never spells that ligature out."""
    models_words = set(_LETTERS.findall(models_text))
    right_spellings = _by_misspelling(models_words)
    by_font = defaultdict(list)
    for word in words:
        by_font[word.font].append(word.text)
    spelled_out = {font: set(_LIGATURE.findall(" ".join(each))) for font, each in by_font.items()}

    models_pairs = set(pairwise(["", *keys_of(models_text), ""]))

    def is_written_at(index: int, right: str) -> bool:
        """A right word such as "light" may stand on a page that has "flight" elsewhere."""
        before = keys_of(words[index - 1].text)[-1:] if index > 0 else [""]
        after = keys_of(words[index + 1].text)[:1] if index + 1 < len(words) else [""]
        key = right.lower()
        pairs = [(other, key) for other in before] + [(key, other) for other in after]
        return not models_pairs.isdisjoint(pairs)

    def respelled(index: int, word: Word) -> Word:
        def respell(spelling: re.Match[str]) -> str:
            found = right_spellings.get(_STRAY_SIGN.sub("?", spelling[0]))
            if found is None or spelling[0] in models_words:
                return spelling[0]
            right, ligature = found
            may_be_right = spelling[0].isalpha() and not is_written_at(index, right)
            return spelling[0] if may_be_right or ligature in spelled_out[word.font] else right

        return word._replace(text=_SPELLING.sub(respell, word.text))

    return [respelled(index, word) for index, word in enumerate(words)]


def _by_misspelling(models_words: set[str]) -> dict[str, tuple[str, str]]:
    """Gives the right word and its ligature for each way in which a font may spell the word."""
    found = {}
    for word in sorted(models_words):
        if len(word) < _SHORTEST_WORD:
            continue
        for ligature in _LIGATURE.finditer(word):
            stand_ins = ["?"]
            if ligature[0] in ("fi", "fl"):  # One "f" for two is more often the author's slip.
                stand_ins += [ligature[0][0], ligature[0][-1]]
            for stand_in in stand_ins:
                misspelling = word[: ligature.start()] + stand_in + word[ligature.end() :]
                found[misspelling] = (word, ligature[0])
    return found
