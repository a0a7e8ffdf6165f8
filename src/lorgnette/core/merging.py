"""Settings that are laid over others: flags over a config file, and overrides over a config."""

from typing import Any


def merged(old: Any, new: Any) -> Any:
    """Lays `new` over `old`. Where both are dicts, at any depth, the keys of both are kept."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}
