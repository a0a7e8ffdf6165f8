"""Draws LaTeX as MathML, which browsers show without a script or a font from elsewhere.

latex2mathml copies text, links, colours and styles from its input unescaped. So its tree is written
out here, with only the elements and attributes that are listed below.
"""

import re
from html import escape, unescape
from xml.etree.ElementTree import Element as Node

_LONGEST_LATEX = 4000  # characters
_DEEPEST = 64  # elements within each other

_TOKENS = {"mi", "mn", "mo", "mtext"}
_ROWS = {"mrow", "mstyle", "mpadded", "mphantom", "menclose", "msqrt", "mspace"}
_TABLE_PARTS = {"mtable", "mtr", "mtd"}
# The elements that put scripts on a base, and the number of scripts that each has.
_SCRIPTS = {"msub": 1, "msup": 1, "munder": 1, "mover": 1, "msubsup": 2, "munderover": 2}
_PAIRS = {"mfrac", "mroot"}

_BOOLEAN = "true|false"
# A large or negative length could cover other text, or push it out of sight.
_LENGTH = r"0|[0-3](?:\.\d{1,4})?e[mx]|\d{1,2}(?:\.\d{1,4})?pt"
# The values that each attribute may have.
_ATTRIBUTES = {
    "accent": _BOOLEAN,
    "accentunder": _BOOLEAN,
    "columnalign": "left|center|right",
    "displaystyle": _BOOLEAN,
    "fence": _BOOLEAN,
    "form": "prefix|infix|postfix",
    "largeop": _BOOLEAN,
    "linethickness": _LENGTH,
    "lspace": _LENGTH,
    "mathvariant": "[a-z-]{1,30}",
    "maxsize": _LENGTH,
    "minsize": _LENGTH,
    "movablelimits": _BOOLEAN,
    "notation": "[a-z ]{1,40}",
    "rspace": _LENGTH,
    "scriptlevel": "[0-2]",
    "separator": _BOOLEAN,
    "stretchy": _BOOLEAN,
    "width": _LENGTH,
}

# Each of these repeats its argument, so nesting them takes time and memory without a bound.
_REPEATING_COMMAND = re.compile(r"\\(?:def|newcommand|newenvironment|sideset)(?![A-Za-z])")
# latex2mathml lacks most of these environments, and invents equation numbers for `align`.
_ALIGNED = re.compile(r"\\(begin|end)\s*\{\s*(?:align|aligned|eqnarray|flalign)\*?\s*\}")
_GATHERED = re.compile(r"\\(begin|end)\s*\{\s*(?:gather|gathered|multline)\*?\s*\}")
_ENVIRONMENT = re.compile(r"\\begin\s*\{(?P<name>[^{}]*)\}.*?\\end\s*\{(?P=name)\}", re.DOTALL)
_STACK = re.compile(r"\\substack\s*\{(?:[^{}]|\{[^{}]*\})*+\}")
_ROW_OR_COLUMN_END = re.compile(r"\\\\|(?<!\\)&")
_SPACED_LETTER = re.compile(r"(\\math[a-z]+)\s*\{\s*([A-Za-z])\s*\}")
_BARE_PERCENT = re.compile(r"(\\.)|%", re.DOTALL)
_FUNCTION_NAME = re.compile("[A-Za-z]{2,}")
_ENTITY_OR_ESCAPE = re.compile(r"&#x[0-9A-Fa-f]{1,6};|\\(?P<character>[%$&#_{}])")


def to_mathml(latex: str, *, display: bool) -> str | None:
    """Gives None for LaTeX that cannot be drawn, whose source the caller then shows."""
    # This reads a table of symbols, for which a run without formulas need not wait.
    from latex2mathml.converter import convert_to_element

    if len(latex) > _LONGEST_LATEX or _REPEATING_COMMAND.search(latex):
        return None
    mode = "block" if display else "inline"
    try:
        tree = convert_to_element(_normalized(latex), display=mode)
        content = "".join(_write(node, depth=0) for node in tree)
    except Exception:  # The library's errors have no common class, and it lets built-in ones out.
        return None
    if not "".join(tree.itertext()).strip():
        return None
    return f'<math display="{mode}" alttext="{escape(latex)}">{content}</math>'


def _normalized(latex: str) -> str:
    """Rewrites what models write in the way that latex2mathml expects."""
    latex = _ALIGNED.sub(r"\\\1{align*}", latex)
    latex = _GATHERED.sub(r"\\\1{matrix}", latex)
    # Only without the spaces does it choose the letter's own character, such as that of the reals.
    latex = _SPACED_LETTER.sub(r"\1{\2}", latex)
    # A model writes no comments, and a comment would hide the rest of the line.
    latex = _BARE_PERCENT.sub(lambda match: match[1] or r"\%", latex)
    # granite-docling writes aligned equations without their environment.
    if _ROW_OR_COLUMN_END.search(_STACK.sub("", _ENVIRONMENT.sub("", latex))):
        return rf"\begin{{align*}}{latex}\end{{align*}}"
    return latex


def _write(node: Node, depth: int) -> str:
    if depth > _DEEPEST:
        raise ValueError("The formula is nested too deeply.")
    tag = node.tag
    children = [_write(child, depth + 1) for child in node]
    if tag == "mi" and _FUNCTION_NAME.fullmatch(node.text or ""):
        return f'<mo lspace="0.167em" rspace="0.167em">{node.text}</mo>'  # Or sin x reads sinx.
    if tag in _TOKENS and not children:
        return f"<{tag}{_attributes(node)}>{escape(_text(node))}</{tag}>"
    if tag in _TOKENS:
        tag = "mrow"  # A browser would take the elements within a token for HTML.
    elif tag in _SCRIPTS and len(children) > _SCRIPTS[tag]:
        # latex2mathml gives a base with brackets, such as a matrix, as several elements.
        base = "".join(children[: -_SCRIPTS[tag]])
        children = [f"<mrow>{base}</mrow>", *children[-_SCRIPTS[tag] :]]
    elif tag not in _ROWS | _TABLE_PARTS and not (tag in _PAIRS and len(children) == 2):
        raise ValueError("The element is unknown, or lacks a part.")
    return f"<{tag}{_attributes(node)}>{''.join(children)}</{tag}>"


def _attributes(node: Node) -> str:
    kept = []
    for name, value in node.attrib.items():
        if name in _ATTRIBUTES and re.fullmatch(_ATTRIBUTES[name], value):
            kept.append(f' {name}="{value}"')
    return "".join(kept)


def _text(token: Node) -> str:
    """The tree has a symbol as an entity, and leaves the backslash of an escaped character."""
    return _ENTITY_OR_ESCAPE.sub(
        lambda match: match["character"] or unescape(match[0]), token.text or ""
    )
