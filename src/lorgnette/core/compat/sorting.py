"""Gives each of a caller's keywords its answer from the table."""

import logging
from collections.abc import Mapping
from typing import Any

from lorgnette.core import checks
from lorgnette.core.compat.harmless import ALWAYS_ON
from lorgnette.core.errors import InputError
from lorgnette.core.option import Option, Switch
from lorgnette.core.vllm_options import HARMLESS, REFUSED, RENAMED, VLLM_OPTIONS

log = logging.getLogger(__name__)


def honoured(options: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """Returns the keywords that we act on. Logs the harmless ones, and raises for any other."""
    for name, value in options.items():
        if name in REFUSED:
            REFUSED[name].check(name, value)
        elif name not in declared and name not in VLLM_OPTIONS:
            hint = checks.nearest(name, [*declared, *VLLM_OPTIONS]) or " Leave it out."
            raise InputError(f"{checks.show(name)} is not an option of lorgnette.{hint}")
    given = {name: value for name, value in options.items() if value is not None}
    if ":" in str(given.get("guided_decoding_backend")):
        raise InputError(
            "guided_decoding_backend has options after its name, which can change answers. "
            "Give them in structured_outputs_config."
        )
    _log_harmless(given)
    ours = {name: value for name, value in given.items() if name in declared}
    for name, value in given.items():
        if name in RENAMED and value not in RENAMED[name].inert_values:
            _set_renamed(ours, name, value, declared)
    return ours


def _log_harmless(given: Mapping[str, Any]) -> None:
    names = []
    for name in sorted(given.keys() & HARMLESS.keys()):
        if name in ALWAYS_ON and given[name] is False:
            log.warning("%s cannot be turned off in lorgnette. %s", name, ALWAYS_ON[name])
        elif given[name] not in HARMLESS[name].inert_values:
            names.append(name)
    if not names:
        return
    notes = dict.fromkeys(f" {HARMLESS[name].note}" for name in names if HARMLESS[name].note)
    log.warning(
        "These options have no effect in lorgnette and change no answer: %s.%s",
        ", ".join(names),
        "".join(notes),
    )


def _set_renamed(
    ours: dict[str, Any], name: str, value: Any, declared: Mapping[str, Option]
) -> None:
    renamed = RENAMED[name]
    value = renamed.kind.check(name, value)
    if isinstance(renamed.kind, Switch):
        value = renamed.when_on
    target, _, key = renamed.target.partition(".")
    if key:
        values = checks.mapping(target, ours.get(target))
        replaced = values.get(key)
        ours[target] = values | {key: value}
    else:
        replaced = ours.get(target)
        ours[target] = value
    if replaced not in (None, value, declared[target].default):
        log.warning("%s replaces the value that was given for %s.", name, renamed.target)
