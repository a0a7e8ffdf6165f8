"""Words messages for a person at the web page, who has its boxes, but no flags and no shell."""

import re

from lorgnette.core.errors import InputError, OptionError
from lorgnette.server.errors import HttpError

# The label that each field of /v1/convert has on the page.
_LABELS = {"pages": "Pages", "password": "Password", "prompt": "Question"}
# Advice that only the server's owner can follow, and what takes its place.
_REWORDINGS = {
    r" \(limits\.\w+\)": "",
    r"HEIC needs a decoder\..*": "This server cannot read HEIC photos. Save it as JPEG.",
    r"This model's maximum context length is.*": (
        "the page and the question are more than this model can take. "
        "Shorten the question, or choose another model"
    ),
    r"Give it with the Password box": "Type it into the Password box, and press Read",
    r"The log has more": "The server's log has more",
}


def in_web_pages_words(message: str) -> str:
    for pattern, replacement in _REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message


def worded_error(error: InputError) -> str:
    if isinstance(error, OptionError) and error.param in _LABELS:
        return in_web_pages_words(error.worded(f"the {_LABELS[error.param]} box"))
    return in_web_pages_words(str(error))


def refusal_for_web_page(error: InputError, *, about_file: bool = False) -> HttpError:
    """Its `param` is the field whose box the page then puts the focus in."""
    message = worded_error(error).rstrip(".")
    first_word, _, rest = message.partition(" ")
    param = error.param
    if first_word in _LABELS:
        param = first_word
        message = f"The {_LABELS[first_word]} box {rest}"
    elif about_file and first_word in ("is", "ends", "has", "cannot"):
        message = f"The file {message}"  # The command puts the file's name before these.
    if about_file:
        param = param or "file"
    return HttpError(400, f"{message[:1].upper()}{message[1:]}.", param)
