"""Tells page numbers and running headers from text that only stands at a page's edge."""

import re
from collections import Counter
from collections.abc import Sequence

# A number with its sign, one Chinese or Japanese character, or a word.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_SIGNED = r"(?<!\w)[-\u2212]\d+(?:[.,]\d+)*(?![\d-])|\(\d+(?:[.,]\d+)+\)"
_TOKEN = re.compile(rf"{_SIGNED}|\d+(?:[.,]\d+)*|[{_IDEOGRAPHS}]|[^\W\d_{_IDEOGRAPHS}]+")
_PAGE_WORDS = (
    "page|pages|p|pg|pag|pág|pagina|página|seite|blatt|side|sida|sivu|strona|strana|oldal|sayfa"
    "|halaman|trang|стр|страница|σελίδα|עמוד|صفحة|第|共|页|頁|쪽|페이지"
)
_COUNT = r"(?!0)\d{1,3}"  # A longer number is more often a year or a document's own number.
_ROMAN = r"(?=[ivx])x{0,3}(?:ix|iv|v?i{0,3})"
_OF = "of|von|de|sur|di|van|av|af|z|из|共|/"
_FILLER = rf"(?:[\W_]|{_PAGE_WORDS}|ページ)*"
_PAGE_NUMBER = re.compile(
    rf"{_FILLER}(?:{_COUNT}|{_ROMAN})(?:{_FILLER}(?:{_OF}){_FILLER}{_COUNT})?{_FILLER}"
)
_NAMED_PAGE = re.compile(rf"(?<!\w)(?:{_PAGE_WORDS})\W{{0,2}}\d")
_LONGEST_PAGE_NUMBER = 30  # characters
_CURRENCY_OR_SHARE = re.compile("[$£¥€₹₩%#]")
_AMOUNT = re.compile(r"[$£¥€₹₩]|\d[.,]\d\d(?![.,]?\d)")
_NEGATIVE_AMOUNT = re.compile(r"[-\u2212]\d+|\(\d+\)")
# After these words, a number is not the page's.
_NUMBER_WORDS = (
    *("no", "nr", "n", "nº", "number", "nummer", "id", "ref"),
    *("invoice", "order", "account", "flat", "unit", "room"),
    *("amount", "balance", "due", "total"),
)


def is_page_number(text: str) -> bool:
    text = text.strip().casefold()
    if len(text) > _LONGEST_PAGE_NUMBER or _CURRENCY_OR_SHARE.search(text):
        return False
    return _PAGE_NUMBER.fullmatch(text) is not None and not _NEGATIVE_AMOUNT.fullmatch(text)


def names_the_page(text: str) -> bool:
    """Whether a number in it is surely the page's."""
    return is_page_number(text) or _NAMED_PAGE.search(text.casefold()) is not None


def has_amount(text: str) -> bool:
    return _AMOUNT.search(text) is not None


def is_repeated(text: str, other_texts: Sequence[str], distance: int) -> bool:
    """Whether a page `distance` further on has all of this text, but for the page's number."""
    tokens = _TOKEN.findall(text.casefold())
    other_tokens = _TOKEN.findall(" ".join(other_texts).casefold())
    others = Counter(other_tokens)
    missing = list((Counter(tokens) - others).elements())
    if not _has_numbers_in_order([token for token in tokens if token not in missing], other_tokens):
        return False
    if not missing:
        return True
    if len(missing) > 1 or not _may_number_the_page(missing[0], tokens):
        return False
    expected = int(missing[0]) + distance
    return any(_is_count(other) and int(other) == expected for other in others - Counter(tokens))


def names_a_section(
    text: str, headings: Sequence[str], other_texts: Sequence[str], distance: int
) -> bool:
    """Whether it is a heading's text, alone or with a number that a nearby page counts on from.

    Such a header changes with each section, so a short section's is never repeated.
    """
    tokens = _TOKEN.findall(text.casefold())
    other_tokens = _TOKEN.findall(" ".join(other_texts).casefold())
    known = [_TOKEN.findall(heading.casefold()) for heading in headings]
    if tokens in known:
        return True
    if len(tokens) < 2 or not other_tokens:
        return False
    for count, rest in ((tokens[0], tokens[1:]), (tokens[-1], tokens[:-1])):
        if rest in known and _may_number_the_page(count, tokens):
            return str(int(count) + distance) in (other_tokens[0], other_tokens[-1])
    return False


def _has_numbers_in_order(tokens: Sequence[str], other_tokens: Sequence[str]) -> bool:
    """An opening and a closing balance may change places."""
    remaining = iter(other_tokens)
    return all(token in remaining for token in tokens if any(map(str.isdigit, token)))


def _is_count(token: str) -> bool:
    return re.fullmatch(r"\d{1,5}", token) is not None


def _may_number_the_page(token: str, tokens: Sequence[str]) -> bool:
    """The numbers of invoices in one file also grow by one a page, and must stay."""
    if not _is_count(token):
        return False
    before = {tokens[index - 1] for index in range(1, len(tokens)) if tokens[index] == token}
    if len(tokens) == 1 or not before.isdisjoint(_PAGE_WORDS.split("|")):
        return True
    return re.fullmatch(_COUNT, token) is not None and before.isdisjoint(_NUMBER_WORDS)
