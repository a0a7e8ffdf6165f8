"""Text that a PDF holds as a string, such as a form's value or a comment."""

import re

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # any but a tab and a newline


def plain_text(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", text)  # A PDF ends lines with CR.
    return _CONTROL_CHARACTER.sub("\ufffd", text)
