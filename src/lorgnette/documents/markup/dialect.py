"""The Markdown that models write: CommonMark with tables, struck text, LaTeX and a few HTML tags.

All other HTML is text here, so what `to_html` returns holds only tags that we chose.
"""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from lorgnette.documents.latex import DISPLAY_LATEX, INLINE_LATEX

STYLE_TAGS = ("b", "strong", "i", "em", "u", "s", "del", "mark", "sub", "sup", "code")
CODE_SPAN = r"(?<!`)(?P<ticks>`{1,8})(?!`)[^\n]{1,1000}?(?<!`)(?P=ticks)(?!`)"

_FORMULA = re.compile(f"{DISPLAY_LATEX}|{INLINE_LATEX}")
_TAG = re.compile(rf"</?(?:{'|'.join(STYLE_TAGS)})>|<br ?/?>|<!-- image(?:: [^<>\n]*)? -->")


def to_html(markdown: str, *, links: bool) -> str:
    """Without `links`, a link stays as its source, so that a reader sees where it leads."""
    parser = _PARSER if links else _PARSER_WITHOUT_LINKS
    return str(parser.render(markdown))


def block_tokens(markdown: str) -> Sequence[Token]:
    return _BLOCK_PARSER.parse(markdown)


def _keep_latex(state: StateInline, silent: bool) -> bool:
    """A rule for markdown-it, which would take a formula's _ and * for emphasis."""
    formula = _FORMULA.match(state.src, state.pos, state.posMax)
    if formula is None:
        return False
    if not silent:
        state.pending += formula[0]
    state.pos = formula.end()
    return True


def _keep_tag(state: StateInline, silent: bool) -> bool:
    """A rule for markdown-it. Markdown has no superscript, nor a line break within a cell."""
    tag = _TAG.match(state.src, state.pos, state.posMax)
    if tag is None:
        return False
    if not silent:
        if tag[0].startswith("<br"):
            state.push("hardbreak", "br", 0)
        else:
            state.push("html_inline", "", 0).content = tag[0]
    state.pos = tag.end()
    return True


def _keep_item_numbers(state: StateCore) -> None:
    """A rule for markdown-it, which would count on from a list's first number."""
    for token in state.tokens:
        if token.type == "list_item_open" and token.info:
            token.attrSet("value", token.info)
            token.attrSet("data-number", token.info + token.markup)


def _parser(*disabled: str) -> MarkdownIt:
    parser = MarkdownIt(options_update={"html": False}).enable(["table", "strikethrough"])
    parser.inline.ruler.after("text", "latex", _keep_latex)
    parser.inline.ruler.after("text", "tag", _keep_tag)
    parser.core.ruler.after("block", "item_numbers", _keep_item_numbers)
    # With references on, a line like "[1]: Smith" would be taken for a link's target and vanish.
    return parser.disable(["reference", "image", *disabled])


_PARSER = _parser()
_PARSER_WITHOUT_LINKS = _parser("link", "autolink")
_BLOCK_PARSER = _parser("inline")
