"""Turns text into Markdown that shows it unchanged.

A character is escaped only where Markdown would take it for markup, so that a search still finds
R&D, snake_case and $5. A formula is not escaped, so that $x_1$ still renders.
"""

import re
from collections.abc import Callable

from lorgnette.documents.latex import INLINE_LATEX

HARD_BREAK = "  \n"

_INLINE_MARKUP = re.compile(
    r"""
      < (?=[A-Za-z/!?]|[^\s<>@]*@)        # the start of an HTML tag, or of a link to an address
    | & (?=\#?\w+;)                       # the start of an HTML entity
    | (?<![^\W_]) _ | _ (?![^\W_])        # an underscore at either end of a word
    | (?<=\S) \* | \* (?=\S)              # an asterisk that touches a word
    | `                                   # the start of code
    | \] (?=[(:])                         # the middle of a link
    | \\ (?=[!-/:-@\[-`{-~]|$)            # a backslash that would escape what follows
    """,
    re.VERBOSE | re.MULTILINE,
)
# The start of a line, up to the character that would begin a block.
_BEFORE_BLOCK_MARKUP = re.compile(
    r"""
    ^( \d{1,9} (?=[.)](?:[ \t]|$))        # a numbered item
     | (?= >                              # a quote
         | (?:[-+*]|\#{1,6}) (?:[ \t]|$)  # a bullet or a heading
         | =+ [ \t]* $                    # the line under a heading
         | [:| \t]* - [-:| \t]* $         # that, a rule, or the line under a table's header
    ))
    """,
    re.VERBOSE | re.MULTILINE,
)
_CLOSING_HASHES = re.compile(r"(?<!\S)(?=#+$)")
# GitHub strikes out what stands between single tildes too. The one that closes follows a word.
_STRIKING_TILDE = re.compile(r"(?<=\S)~|~(?=~)")
_SIGN_AT_AN_END = re.compile(r"\A[*~]|(?<!\\)[*~]\Z")
_FORMULA = re.compile(INLINE_LATEX)
_DOLLAR_OF_NO_PRICE = re.compile(r"\$(?!\d)(?:(?<=[^\s(]\$)|(?![ ]\d))")
_SURELY_LATEX = re.compile(r"\\[A-Za-z]|[\^_]")
_MARKUP_IN_DOUBTFUL_FORMULA = re.compile(r"[*`\\]|~~|\][(:]|&#?\w+;")
# Where a viewer without formulas would see the start of a tag, an entity or a link's target.
_LIVE_MARKUP_IN_FORMULA = re.compile(
    r"""
      < (?=[/!?] | [A-Za-z][A-Za-z0-9-]*+ (?:\s*/?>|\s+[A-Za-z_:]) | [^\s<>@:]*+[@:])
    | & (?=\#?\w+;)
    | \] (?=[(:])
    """,
    re.VERBOSE,
)


def escape(text: str, *, formulas: bool = True) -> str:
    """Takes text that stands within a line. Without `formulas`, each dollar sign is only that."""
    pieces = split_at_formulas(text) if formulas else [text]  # text and formulas in turn
    escape_piece = escaper(text, has_formulas=len(pieces) > 1)
    return "".join(
        inert_latex(piece) if index % 2 else escape_piece(piece)
        for index, piece in enumerate(pieces)
    )


def escaper(text: str, *, has_formulas: bool) -> Callable[[str], str]:
    """Gives the function that escapes a piece of this text, which formulas or styles divide.

    Dollar signs and tildes work in pairs, so whether they are markup depends on the whole.
    """
    # No viewer takes prices alone for a formula, but some pair any other two dollar signs.
    escapes_dollars = text.count("$") > 1 and (has_formulas or _DOLLAR_OF_NO_PRICE.search(text))
    escapes_tildes = text.count("~") > 1

    def escape_piece(piece: str) -> str:
        markdown = _INLINE_MARKUP.sub(r"\\\g<0>", piece)
        if escapes_dollars:
            markdown = markdown.replace("$", "\\$")
        if escapes_tildes:
            markdown = _STRIKING_TILDE.sub(r"\\~", markdown)
        if len(piece) < len(text):  # A sign that stands alone in its piece may touch the next one.
            markdown = _SIGN_AT_AN_END.sub(r"\\\g<0>", markdown)
        return markdown

    return escape_piece


def escape_line_starts(markdown: str) -> str:
    return _BEFORE_BLOCK_MARKUP.sub(r"\1\\", markdown)


def escape_heading_end(markdown: str) -> str:
    return _CLOSING_HASHES.sub(r"\\", markdown)


def paragraph(text: str, *, formulas: bool = True) -> str:
    """Keeps the text's line breaks. Indentation goes, since it would make a line into code."""
    lines = "\n".join(line.strip() for line in text.strip().splitlines())
    markdown = escape_line_starts(escape(lines, formulas=formulas))
    return re.sub(r"(?<!\n)\n(?!\n)", HARD_BREAK, markdown)


def inert_latex(latex: str) -> str:
    """A backslash would change the formula, but a space does not, and it breaks markup too."""
    return _LIVE_MARKUP_IN_FORMULA.sub(r"\g<0> ", latex)


def split_at_formulas(text: str) -> list[str]:
    """Gives text and formulas in turn."""
    pieces = []
    start = 0
    for formula in _FORMULA.finditer(text):
        # What may as well be prose, like $2*3*4$, is better shown as it is in every viewer.
        if _SURELY_LATEX.search(formula[0]) or not _MARKUP_IN_DOUBTFUL_FORMULA.search(formula[0]):
            pieces += [text[start : formula.start()], formula[0]]
            start = formula.end()
    return [*pieces, text[start:]]
