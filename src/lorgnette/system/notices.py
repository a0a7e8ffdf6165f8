"""Makes the `lorgnette` logger heard in a script that has not set up logging."""

import logging
import sys


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (
            not logging.getLogger().handlers
        ):  # otherwise the application's own handlers get the record
            print(f"lorgnette: {self.format(record)}", file=sys.stderr)


def show_notices() -> None:
    logger = logging.getLogger("lorgnette")
    if not logger.handlers:
        logger.addHandler(_Fallback())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
