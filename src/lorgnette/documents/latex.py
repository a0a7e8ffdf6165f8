"""Finds the formulas within an element's text, which stand between dollar signs.

The patterns have no groups and no bare spaces, so they fit into any other, even a verbose one.
"""

import re

_LONGEST_FORMULA = 4000  # characters

_BODY = rf"(?:[^$\n\\]|\\.){{1,{_LONGEST_FORMULA}}}+"
_WORD = r"[^\W\d_]{2,}"
# Text between two prices has words in a row, as in "US$5 or US$ 6", or goes on from the first sign,
# as in "($) ($)". A formula has such words only within a command like \text.
_NOT_PROSE = (
    r"(?:(?=[^$\n]*\\[A-Za-z])"
    rf"|(?![),;/]|[\d.,]+[ ]{_WORD}|[^$\n]*[\w,.)][ ]{_WORD}[ ][\w(]))"
)
_DISPLAYED = rf"\$\${_NOT_PROSE}{_BODY}\$\$"
# This starts as no price does, so a digit may follow it, as in $\pm$5.
_COMMAND_OR_SCRIPT = rf"\$(?=\\[A-Za-z]|[_^]\{{){_BODY}\$"
# This is pandoc's rule, by which "$5 or $6" and "$5-$10" are prices.
_TIGHT = rf"\$(?!\s){_NOT_PROSE}{_BODY}(?<!\s)\$(?!\d)"
# Some models put a space inside each sign.
_PADDED = rf"\$(?=[ ][^$\n]*[\\^_=]){_NOT_PROSE}{_BODY}(?<=[ ])\$(?![ ]?\d)"

INLINE_LATEX = rf"(?:(?<!\\)(?:{_DISPLAYED}|{_COMMAND_OR_SCRIPT}|{_TIGHT}|{_PADDED}))"
# A formula that a model set apart in its Markdown. It may have several lines, but no empty one.
DISPLAY_LATEX = (
    rf"(?:(?<![\\$])\$\${_NOT_PROSE}(?:[^$\n\\]|\\[\s\S]|\n(?![ \t]*\n))"
    rf"{{1,{_LONGEST_FORMULA}}}+\$\$)"
)

_SCRIPT_OR_COMMAND = re.compile(r"[_^]\{|\\[A-Za-z]{2}")


def kept_latex(cell_text: str) -> bool:
    """A table's origin is that of all its cells, though one may have kept the model's LaTeX."""
    return _SCRIPT_OR_COMMAND.search(cell_text) is not None
