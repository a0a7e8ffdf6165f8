"""Mends a model's DocTags, so that docling-core keeps all their text.

Its parser drops an element that is not closed, text outside the elements that it knows, and anything in angle
brackets. A page cut by the token limit, or a line of C++, would lose text without a word.
"""

import re

LESS_THAN = "\ufdd0"  # a Unicode noncharacter that stands for a literal "<" while the tags are parsed

_FLOATS = {"otsl", "picture"}
_NOTES = {"caption", "footnote"}
_LISTS = {"ordered_list", "unordered_list"}
_TEXTS = {"text", "title", "formula", "code", "list_item", "page_header", "page_footer", *_NOTES}
_TEXTS |= {"checkbox_selected", "checkbox_unselected", *(f"section_header_level_{n}" for n in range(1, 7))}
_FILLED_CELLS = {"fcel", "ched", "rhed", "srow"}
_CELLS = {*_FILLED_CELLS, "ecel", "lcel", "ucel", "xcel", "nl"}
_ALIASES = {"chart": "picture", "document_index": "otsl"}
_ALIASES |= dict.fromkeys(["paragraph", "references", "smiles", "key", "value"], "text")
_WRAPPERS = {"doctag", "form", "group", "inline", "key_value_region", "page_break", "link", "rec"}
_NAMES = "|".join(
    sorted({*_FLOATS, *_LISTS, *_TEXTS, *_CELLS, *_ALIASES, *_WRAPPERS} - {"key", "value", "link", "rec"})
)
_TAG = re.compile(rf"(</?(?:{_NAMES}|(?:loc|key|value|link|rec)_\d+)>)")
# A text element from its box to the last of its closing tags before the next box. Tags in there are text.
_WHOLE = re.compile(
    rf"(<({'|'.join(sorted(_TEXTS))})>(?:<loc_\d+>){{4}})((?:(?!<loc_|</\2>\s*<\2>).)*)(</\2>)", re.DOTALL
)
_CUT_TAG = re.compile(r"<(?:l|lo|loc|loc_\d*)?$")  # a box is spelled in several tokens, so the limit can split it


def plain_text(doctags: str) -> str:
    """Every word that the model wrote, an element or a table cell to a line."""
    return "\n".join(text.strip() for text in _TAG.split(_CUT_TAG.sub("", doctags))[::2] if text.strip())


def mend(doctags: str) -> str:
    """Well-formed DocTags with the same text, in which a literal "<" is LESS_THAN."""
    writer = _Writer()
    doctags = _WHOLE.sub(lambda m: m[1] + _TAG.sub(lambda tag: LESS_THAN + tag[0][1:], m[3]) + m[4], doctags)
    for index, piece in enumerate(_TAG.split(_CUT_TAG.sub("", doctags))):
        if index % 2:
            writer.tag(piece)
        else:
            writer.text(piece)
    writer.close_to(0)
    mended = "".join(writer.pieces)
    # The parser takes whatever follows a filled cell's tag for its text, even the next tag.
    return re.sub(rf"<(?:{'|'.join(_FILLED_CELLS)})>\s*(?=<)", "<ecel>", mended)


class _Writer:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.open: list[str] = []
        self.in_cell = False

    @property
    def inside(self) -> str | None:
        return self.open[-1] if self.open else None

    def close_to(self, depth: int) -> None:
        while len(self.open) > depth:
            self.pieces.append(f"</{self.open.pop()}>")
            self.in_cell = False

    def begin(self, name: str) -> None:
        parents = _LISTS if name == "list_item" else _FLOATS if name in _NOTES else set()
        self.close_to(1 if self.open and self.open[0] in parents else 0)
        if name == "list_item" and not self.open:
            self.begin("unordered_list")
        self.open.append(name)
        self.pieces.append(f"<{name}>")
        self.in_cell = False

    def tag(self, tag: str) -> None:
        name = re.sub(r"^(loc|key|value|link|rec)_\d+$", r"\1", tag.strip("</>"))
        name = _ALIASES.get(name, name)
        if name == "loc":
            if self.inside != "otsl" or not self.in_cell:
                self.pieces.append(tag)
        elif self.inside == "code" and name not in {"code", "doctag", *_NOTES}:
            self.text(tag)  # a listing of HTML has <title> and <form> of its own
        elif name in _CELLS:
            self.cell(name)
        elif name in _WRAPPERS:
            return
        elif not tag.startswith("</"):
            self.begin(name)
        elif name in self.open:
            self.close_to(self.open.index(name))

    def cell(self, name: str) -> None:
        if "otsl" not in self.open:
            self.begin("otsl")
        self.close_to(1)
        self.pieces.append(f"<{name}>")
        self.in_cell = name in _FILLED_CELLS

    def text(self, text: str) -> None:
        if self.inside == "picture":
            text = re.sub(r"^(?:<\w+>)+", "", text)  # the picture's class, such as <logo>
        if self.inside == "code" and (language := re.match(r"<_[^<>]+_>", text)):
            self.pieces.append(language[0])
            text = text[language.end() :]
        if self.inside not in _TEXTS and not self.in_cell:
            if not text.strip():
                return
            if self.inside == "otsl":
                self.cell("fcel")
            else:
                self.begin("list_item" if self.inside in _LISTS else "text")
        if self.inside == "caption":
            text = text.replace("\n", " ")  # the parser finds only captions of one line
        self.pieces.append(text.replace("<", LESS_THAN))
