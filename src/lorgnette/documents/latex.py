"""Finds the formulas within an element's text, which stand between dollar signs."""

# Two prices, as in "$5 or $6", are not a formula.
INLINE_LATEX = r"\$(?![\d.,]+[ ])[^$\n<]+\$(?!\d)"
