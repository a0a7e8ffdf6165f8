"""DocTags to Markdown, through docling-core."""

import re

from lorgnette.documents.doctags import LESS_THAN, mend, plain_text

_FURNITURE = re.compile(r"<(page_header|page_footer)>.*?</\1>", re.DOTALL)
_WORD = re.compile(r"[^\W_]+")
# Inline LaTeX, which is left alone, or else a character that Markdown would take for markup where it stands.
_SPECIAL = re.compile(
    r"\$(?![\d.,]+ )[^$\n]+\$(?!\d)|(<(?=[A-Za-z/!?])|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|(?<=\S)\*|\*(?=\S)|`)"
)
_BLOCK_START = re.compile(r"^(\d+(?=[.)] )|(?=>|[-+*] |#+ ))", re.MULTILINE)  # of a list, a quote or a heading


def to_markdown(doctags: str) -> tuple[str, str | None]:
    """The page without its running header and footer, and what went wrong, if anything did."""
    body = _FURNITURE.sub("", mend(doctags))
    text = plain_text(re.sub(r"<_[^<>]+_>", "", body)).replace(LESS_THAN, "<")
    try:
        markdown = _export(body)
    except (IndexError, ValueError):  # the parser's answer to a ragged table, for one
        markdown = ""
    if set(_WORD.findall(text)) <= set(_WORD.findall(markdown)):
        return markdown, None
    return escape(text).replace("\n", "\n\n"), "the model's markup is malformed, so its text is kept without layout"


def escape(text: str) -> str:
    """docling-core's own escaping skips tables, breaks $x_1$, and makes R&D and snake_case hard to search for."""
    return _SPECIAL.sub(lambda match: f"\\{match[1]}" if match[1] else match[0], text)


def _export(doctags: str) -> str:
    # Late: with pandas and pydantic this takes over a second.
    from docling_core.types.doc import DoclingDocument, DocTagsDocument  # type: ignore[attr-defined]

    document = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([doctags], None))
    for item in document.texts:
        text = item.text.replace(LESS_THAN, "<")
        item.text = text if item.label in ("code", "formula") else escape(text)
        if item.label.value == "text":
            item.text = _BLOCK_START.sub(r"\1\\", item.text)
    for table in document.tables:
        for cell in table.data.table_cells:
            cell.text = escape(cell.text.replace(LESS_THAN, "<"))
    return document.export_to_markdown(escape_html=False, escape_underscores=False)
