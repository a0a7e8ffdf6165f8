"""Finds the fonts that draw one character and name another.

The model and the PDF may disagree because either is wrong. A font with a wrong encoding is a
cipher: its text repeats its characters just where the model's text does. A misreading does not.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Hamming, Indel

from lorgnette.documents.reconcile.block import Block, written_text
from lorgnette.documents.reconcile.lines import split_lines
from lorgnette.documents.reconcile.tokens import keys_of_words
from lorgnette.documents.sources.text_layer import UNKNOWN, Word

_CONFIRMED_SHARE = 0.25  # A font is right if the model wrote this many of its words too.
_SAME_TEXT = 0.6  # the similarity from which two texts are readings of the same letters
_MATCHED_SHARE = 0.6  # A block with this share of its tokens in the PDF has no wrong font.
_SAME_PATTERN = 0.65  # The patterns of two unrelated texts have a similarity of about 0.4.
_FEWEST_REPEATS = 20  # in a pattern that is compared loosely
_FEWEST_LETTERS = 6  # in a text whose pattern must be equal
_FARTHEST_REPEAT = 30  # characters; a slip of the model's disturbs the pattern only this far
_MOST_SYMBOLS = 0.5  # the share of a text that may be neither letters nor digits
_FEWEST_DISPUTED_LETTERS = 12
_FEWEST_DISPUTED_DIGITS = 6


class FontCheck(NamedTuple):
    wrong: set[int]
    disputed: set[int]  # The model read something else, and nothing tells who is right.


def check_fonts(blocks: Sequence[Block], matched: set[Word]) -> FontCheck:
    blocks = [block for block in blocks if block.keys and block.words]
    words = [word for block in blocks for word in block.words if any(map(str.isalnum, word.text))]
    confirmed = Counter(word.font for word in words if word in matched)
    counts = Counter(word.font for word in words)
    fonts = {word.font for block in blocks for word in block.words}
    suspects = {font for font in fonts if confirmed[font] <= _CONFIRMED_SHARE * counts[font]}

    wrong: set[int] = set()
    disputed: set[int] = set()
    disputed_letters: Counter[int] = Counter()
    for block in blocks:
        suspect_words = [word for word in block.words if word.font in suspects]
        if _are_other_numbers(suspect_words, block):
            disputed.update(word.font for word in suspect_words)
        if 2 * len(suspect_words) <= len(block.words) or block.matched_share >= _MATCHED_SHARE:
            continue
        pdfs = " ".join(word.text for line in split_lines(block.words) for word in line)
        models = written_text(block.element)
        if UNKNOWN * 2 in pdfs or _are_alike(pdfs, models):
            continue
        if _is_cipher(pdfs, models) or (_is_junk(pdfs) and not _is_junk(models)):
            wrong.update(word.font for word in suspect_words)
        elif _is_rival_reading(pdfs, models):
            if _have_same_word_lengths(pdfs, models) and len(models) >= _FEWEST_LETTERS:
                disputed.update(word.font for word in suspect_words)
            for word in suspect_words:
                disputed_letters[word.font] += sum(map(str.isalpha, word.text))
    disputed |= {font for font, n in disputed_letters.items() if n >= _FEWEST_DISPUTED_LETTERS}
    return FontCheck(wrong, disputed - wrong)


def _are_other_numbers(words: Sequence[Word], block: Block) -> bool:
    """Whether the model wrote numbers as long as these words' own, but mostly of other digits."""
    pdfs = list(filter(str.isdigit, keys_of_words(sorted(words, key=lambda word: word.order))))
    models = [key for key in block.unmatched if key is not None and key.isdigit()]
    if list(map(len, pdfs)) != list(map(len, models)):
        return False
    digits = "".join(pdfs)
    differing = Hamming.distance(digits, "".join(models))
    return len(digits) >= _FEWEST_DISPUTED_DIGITS and 2 * differing > len(digits)


def _are_alike(one: str, other: str) -> bool:
    """Also if one is only a part of the other."""
    one = _without_spaces(unicodedata.normalize("NFKD", one)).casefold()
    other = _without_spaces(unicodedata.normalize("NFKD", other)).casefold()
    return Indel.normalized_similarity(one, other) >= _SAME_TEXT or one in other or other in one


def _is_cipher(pdfs: str, models: str) -> bool:
    if sum(map(str.isalpha, models)) < _FEWEST_LETTERS:
        return False
    # In these scripts the model confuses the same letters each time, which looks like a cipher.
    if not _is_latin(pdfs) and _scripts(pdfs) == _scripts(models):
        return False
    if _is_shifted(_without_spaces(pdfs), _without_spaces(models)):
        return True
    pattern = _pattern(_without_spaces(pdfs))
    # The font may misname the space too, and the PDF's text then has a letter for it.
    for text in _without_spaces(models), models:
        other = _pattern(text)
        if pattern == other and any(pattern):
            return True
        repeats = list(filter(None, pattern))
        similarity = Indel.normalized_similarity(repeats, list(filter(None, other)))
        if len(repeats) >= _FEWEST_REPEATS and similarity >= _SAME_PATTERN:
            return True
    return False


def _is_rival_reading(pdfs: str, models: str) -> bool:
    """A small model misreads other scripts wholesale, and gives up on print that is too small."""
    has_words = 2 * sum(map(str.isalpha, models)) >= sum(map(str.isalpha, pdfs))
    return has_words and _is_latin(pdfs)


def _is_shifted(pdfs: str, models: str) -> bool:
    """Whether each character's code is off by the same amount."""
    if len(pdfs) != len(models):
        return False
    return len({ord(one) - ord(other) for one, other in zip(pdfs, models, strict=True)}) == 1


def _have_same_word_lengths(one: str, other: str) -> bool:
    return list(map(len, one.split())) == list(map(len, other.split()))


def _scripts(text: str) -> set[str]:
    """The name of a letter starts with that of its script."""
    return {unicodedata.name(letter, "").split(" ")[0] for letter in text if letter.isalpha()}


def _pattern(text: str) -> list[int]:
    """For each character, how far back it last stood, or 0."""
    last_seen: dict[str, int] = {}
    distances = []
    for index, character in enumerate(text):
        distance = index - last_seen.get(character, index)
        distances.append(distance if distance <= _FARTHEST_REPEAT else 0)
        last_seen[character] = index
    return distances


def _is_junk(text: str) -> bool:
    """Full stops and underscores do not count, since they also make leaders and blanks."""
    characters = [character for character in _without_spaces(text) if character not in "._"]
    symbols = sum(unicodedata.category(character)[0] in "PS" for character in characters)
    return len(characters) >= _FEWEST_LETTERS and symbols > _MOST_SYMBOLS * len(characters)


def _is_latin(text: str) -> bool:
    letters = list(filter(str.isalpha, text))
    return 2 * sum(letter < "\u0250" for letter in letters) > len(letters)


def _without_spaces(text: str) -> str:
    return "".join(text.split())
