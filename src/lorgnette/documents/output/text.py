"""Renders elements as plain text."""

from collections.abc import Callable, Iterable

from lorgnette.documents.elements import Cell, Element


def render_text(element: Element) -> str:
    if element.kind == "table":
        return _table(element.cells)
    if element.kind != "list_item":
        return element.text
    if element.checked is not None:
        return f"{checkbox(element.checked)} {element.text}".strip()
    return f"{element.number or '-'} {element.text}"


def checkbox(checked: bool) -> str:
    return "[x]" if checked else "[ ]"


def join_elements(elements: Iterable[Element], render: Callable[[Element], str]) -> str:
    """Puts an empty line between elements, except between the items of a list."""
    parts: list[str] = []
    previous_kind = None
    for element in elements:
        rendered = render(element)
        if not rendered:
            continue
        if parts:
            in_one_list = element.kind == "list_item" and previous_kind == "list_item"
            parts.append("\n" if in_one_list else "\n\n")
        parts.append(rendered)
        previous_kind = element.kind
    return "".join(parts)


def _table(cells: Iterable[Cell]) -> str:
    rows: dict[int, list[str]] = {}
    for cell in cells:
        rows.setdefault(cell.row, []).append(cell.text)
    return "\n".join("\t".join(row) for row in rows.values())
