"""From a model's answer to elements, in whichever markup the model writes."""

from lorgnette.documents.elements import Element
from lorgnette.documents.markup import doctags, markdown


def parse_answer(answer: str, markup: str) -> list[Element]:
    if markup == "doctags":
        return doctags.parse(answer)
    return markdown.parse(answer)
