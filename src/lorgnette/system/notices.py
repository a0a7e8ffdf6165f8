"""What lorgnette says on stderr."""

import logging
import re
import sys

# Control characters, line separators, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Escapes what could command a terminal or forge a line, as a file's name may."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _FallbackHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:
            return  # The application has set up logging, and its own handlers get the record.
        print(f"lorgnette: {printable(record.getMessage())}", file=sys.stderr)
        if record.exc_info:
            for line in logging.Formatter().formatException(record.exc_info).split("\n"):
                print(printable(line), file=sys.stderr)


def show_notices() -> None:
    """Makes the `lorgnette` logger heard in a script that has not set up logging."""
    logger = logging.getLogger("lorgnette")
    if not logger.handlers:
        logger.addHandler(_FallbackHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
