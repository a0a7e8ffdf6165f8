"""The helpers that scripts import from `vllm.utils`."""

import secrets

from lorgnette.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    """Returns 16 random hexadecimal digits, which scripts use as a request's id."""
    return secrets.token_hex(8)
