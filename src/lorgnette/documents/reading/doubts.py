"""The reasons to doubt a model's answer for a page, before any repair."""

from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Indel

from lorgnette.core.outputs import CompletionOutput
from lorgnette.documents.doubt import COMPARE, TEXT_LAYER, Doubt
from lorgnette.documents.elements import HEADERS_AND_FOOTERS, Box, Element
from lorgnette.documents.ink.unread import find_unread_text
from lorgnette.documents.output.text import render_text
from lorgnette.documents.reading.prepare import PreparedPage
from lorgnette.documents.reading.words import count_letters, find_unmatched, split_words
from lorgnette.documents.reconcile.drawn_text import DrawnText

# What the answer lacks of the text layer. It is doubtful from this share and this many letters on.
_MISSED_SHARE = 0.1
_MISSED_LETTERS = 40
_MISSED_LETTERS_OF_A_SHORT_PAGE = 10  # These suffice if they are half of the page.
_LARGEST_PICTURE = 0.5  # of the page's area
_PICTURE_MARGIN = 0.01  # of the page's sides

# What the answer adds to the text layer.
_ADDED_PASSAGE_SHARE = 0.6
_ADDED_LETTERS = 25
_BOX_MARGIN = 0.01  # of the page's sides, by which a block's box may miss its text
_LETTERS_PER_INKED_LETTER = 3  # A poor scan shows this little of each.
_QUOTED_WORDS = 6
_QUOTED_CHARACTERS = 80

# A block repeats another if they share this much of their words, and of the larger one's box.
_SAME_BLOCK_SHARE = 0.7

# Without a text layer, the answer's letters are held against the glyphs that the ink suggests.
_FEWEST_LETTERS_PER_GLYPH = 0.3
_FEWEST_LETTERS_SLACK = 30
_MOST_LETTERS_PER_GLYPH = 2.5
_MOST_LETTERS_SLACK = 8

# On a faint page, the model counts as unsure from this share of the usual limit on. For the default
# model that is a mean logprob of -0.14. It reads mirrored print at about -0.3.
_FAINT_LIMIT_SHARE = 0.4

_SHORTEST_TELLING_VALUE = 4  # letters of a form's value


def doubts_about_ending(answer: CompletionOutput) -> Iterator[Doubt]:
    if answer.finish_reason == "repetition":
        message = (
            "the model repeated itself and was stopped, so the rest of the page may be missing"
        )
        yield Doubt(message, 0.5)
    elif answer.finish_reason == "length":
        tokens = len(answer.token_ids)
        yield Doubt(f"cut off at the model's limit, after {tokens} tokens. {COMPARE}", 0.4)
    elif answer.finish_reason != "stop":
        yield Doubt(f"the model failed on it ({answer.finish_reason})", 10)


def doubts_about_content(
    page: PreparedPage, rotation: int, elements: Sequence[Element]
) -> Iterator[Doubt]:
    added = _added_text(page, elements) or _text_without_ink(page, rotation, elements)
    added = added or _text_read_twice(page, elements)
    yield from filter(None, [_missing_text(page, rotation, elements), added])


def doubts_about_confidence(
    page: PreparedPage,
    answers: Sequence[CompletionOutput],
    elements: Sequence[Element],
    unsure_logprob: float,
) -> Iterator[Doubt]:
    if not written_words(elements) or (page.layer_covers_page and page.rotation_is_sure):
        return
    tokens = sum(len(answer.token_ids) for answer in answers)
    mean_logprob = sum(answer.cumulative_logprob or 0 for answer in answers) / max(1, tokens)
    cost = min(1, -mean_logprob)
    if page.is_faint_scan and mean_logprob < _FAINT_LIMIT_SHARE * unsure_logprob:
        cause = "illegible, or only show through from the other side"
        yield Doubt(f"is faint and the model was unsure of it, so it may be {cause}", cost)
    elif mean_logprob < unsure_logprob:
        cause = "illegible" if page.rotation_is_sure else "upside down or illegible"
        yield Doubt(f"the model was unsure of it, so it may be {cause}", cost)


def overlooked_fields(
    page: PreparedPage, elements: Sequence[Element]
) -> tuple[tuple[str, str], ...]:
    """The name and value of each field of a form that the answer does not surely hold."""
    written = f" {' '.join(written_words(elements))} "
    overlooked = []
    for field in page.fields:
        value = field.value
        words = split_words(value)
        # A short value, or a tick, proves nothing by appearing somewhere on the page.
        is_telling = count_letters(words) >= _SHORTEST_TELLING_VALUE and not value.startswith("[x]")
        if not is_telling or f" {' '.join(words)} " not in written:
            overlooked.append((field.name, value))
    return tuple(overlooked)


def written_words(elements: Sequence[Element]) -> list[str]:
    return split_words(" ".join(map(render_text, elements)))


def _missing_text(page: PreparedPage, rotation: int, elements: Sequence[Element]) -> Doubt | None:
    written = written_words(elements)
    if not elements:
        return Doubt(f"has ink, but the model wrote nothing. {COMPARE}", 2)
    # A page number beside a picture of the whole page is no reading of it.
    body = [element for element in elements if element.kind not in HEADERS_AND_FOOTERS]
    is_only_pictures = bool(body) and not written_words(body)
    if is_only_pictures and not page.layer_covers_page and page.shows_text:
        return Doubt(f"has text or handwriting, but the model saw only a picture. {COMPARE}", 1)
    doubt = _missing_from_text_layer(page, rotation, elements, written)
    if doubt is not None or page.layer_covers_page:
        return doubt

    letters = count_letters(written)
    fewest_letters = _FEWEST_LETTERS_PER_GLYPH * page.ink.glyphs - _FEWEST_LETTERS_SLACK
    if page.ink.rotation_is_sure and letters < fewest_letters:
        message = f"has far less text than its ink suggests. {COMPARE}"
        return Doubt(message, 1 - letters / page.ink.glyphs)

    return _text_outside_boxes(page, rotation, elements)


def _text_outside_boxes(
    page: PreparedPage, rotation: int, elements: Sequence[Element]
) -> Doubt | None:
    boxes = [element.box for element in elements if element.box is not None]
    if not page.ink.has_lines or len(boxes) < len(elements):
        return None
    unread = find_unread_text(page.strokes(rotation), boxes)
    if unread is None:
        return None
    return Doubt(unread.message, unread.glyphs / max(page.ink.glyphs, unread.glyphs))


def _missing_from_text_layer(
    page: PreparedPage, rotation: int, elements: Sequence[Element], written: list[str]
) -> Doubt | None:
    # A model rightly leaves out the labels of a chart, but not a page that it takes for a picture.
    pictures = []
    for element in elements:
        box = element.box
        if element.kind == "picture" and box and box.width * box.height < _LARGEST_PICTURE:
            pictures.append(box.grown(_PICTURE_MARGIN))
    wanted: list[str] = []
    heights: list[float] = []
    layer = page.text_layer.rotated(rotation)
    width, height = layer.graphics.size
    for word in layer.words:
        x, y = word.box.scaled(1 / width, 1 / height).centre
        if not any(picture.contains(x, y) for picture in pictures):
            words = split_words(word.text)
            wanted += words
            heights += [y] * len(words)

    missed = find_unmatched(wanted, written)
    least_letters = _MISSED_LETTERS if missed.share < 0.5 else _MISSED_LETTERS_OF_A_SHORT_PAGE
    if missed.share < _MISSED_SHARE or missed.letters < least_letters:
        return None
    # This names a place and quotes nothing: the model may have missed the words because they are
    # blacked out or invisible.
    place = f"{heights[missed.passage_start]:.0%} of the way down the page"
    return Doubt(f"lacks {missed.share:.0%} of {TEXT_LAYER}, as at {place}", missed.share)


def _text_without_ink(
    page: PreparedPage, rotation: int, elements: Sequence[Element]
) -> Doubt | None:
    """On a scan, a model may write a passage into an empty space or a plain picture."""
    if page.layer_covers_page or page.is_faint_scan:
        return None
    drawn = DrawnText(page.upright(rotation).convert("L"))
    for element in elements:
        letters = count_letters(written_words([element]))
        if element.box is None or element.is_description or letters < _ADDED_LETTERS:
            continue
        region = element.box.grown(_BOX_MARGIN).scaled(*drawn.graphics.size)
        if not drawn.could_hold(letters // _LETTERS_PER_INKED_LETTER, region):
            place = f"{element.box.top:.0%} of the way down the page"
            share = letters / count_letters(written_words(elements))
            return Doubt(f"has text where it shows none, at {place}, which may be invented", share)
    return None


def _text_read_twice(page: PreparedPage, elements: Sequence[Element]) -> Doubt | None:
    """A model that has lost its place may go back and read some blocks again, without looping."""
    if page.layer_covers_page:
        return None
    blocks: list[tuple[Box, list[str]]] = []
    repeats: list[tuple[Box, list[str]]] = []
    for element in elements:
        words = written_words([element])
        if element.box is None or count_letters(words) < _ADDED_LETTERS:
            continue
        block = (element.box, words)
        if any(_is_same_block(*block, *earlier) for earlier in blocks):
            repeats.append(block)
        else:
            blocks.append(block)
    if not repeats:
        return None
    first_box, _ = repeats[0]
    letters = sum(count_letters(words) for _, words in repeats)
    message = f"has a passage twice, at {first_box.top:.0%} of the way down the page"
    return Doubt(message, letters / count_letters(written_words(elements)))


def _is_same_block(box: Box, words: list[str], other_box: Box, other_words: list[str]) -> bool:
    if box is other_box:  # These are paragraphs of one block of Markdown, which has only one box.
        return False
    if box.overlap(other_box) <= _SAME_BLOCK_SHARE * max(box.area, other_box.area):
        return False
    return Indel.normalized_similarity(words, other_words) >= _SAME_BLOCK_SHARE


def _added_text(page: PreparedPage, elements: Sequence[Element]) -> Doubt | None:
    # A formula's LaTeX is neither in the text layer nor in the ink.
    prose = written_words([element for element in elements if element.kind != "formula"])
    if not page.layer_covers_page:
        if count_letters(prose) > _MOST_LETTERS_PER_GLYPH * page.ink.glyphs + _MOST_LETTERS_SLACK:
            return Doubt("has far more text than its ink suggests, so some may be invented", 1)
        return None
    field_words = split_words(" ".join(f"{field.name} {field.value}" for field in page.fields))
    added = find_unmatched(prose, page.layer_words + field_words)
    if added.passage_share < _ADDED_PASSAGE_SHARE or added.letters < _ADDED_LETTERS:
        return None
    # These are the model's words, so they can be quoted.
    start = " ".join(prose[added.passage_start :][:_QUOTED_WORDS])[:_QUOTED_CHARACTERS]
    return Doubt(f"has a passage that {TEXT_LAYER} lacks, starting {start!r}", added.share)
