"""From a schema, regex, choice or grammar to one that llguidance is known to take.

Each is first compiled in a child process, `grammar_worker.py`, because killing a process is the
only way to stop a compilation that takes too long.
"""

import json
import logging
import threading
from collections import OrderedDict
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import Any

from lorgnette.core.answer_markers import Reasoning, ToolGrammar
from lorgnette.core.errors import InputError
from lorgnette.core.hashing import digest
from lorgnette.core.limits import Limits
from lorgnette.core.sampling import SamplingParams
from lorgnette.core.structured_outputs import StructuredOutputsParams
from lorgnette.models.family import Family
from lorgnette.system.worker import RestartingWorker, WorkerError, WorkerTimeoutError

log = logging.getLogger(__name__)

_CACHED_GRAMMARS = 64
_LARGEST_EXACT_INTEGER = 2**53  # llguidance keeps numbers as floats.


class GrammarCompiler:
    """Many threads may call it. They compile one at a time, but a cached grammar never waits."""

    def __init__(self, family: Family, limits: Limits, *, compact_json: bool = False) -> None:
        """`compact_json` allows no whitespace in JSON, unless a request has a pattern for it."""
        self.process = RestartingWorker(
            "lorgnette.inputs.grammar_worker", setup=lambda: family.vocabulary_spec()._asdict()
        )
        self._family = family
        self._limits = limits
        self._whitespace = "" if compact_json else None  # None is the worker's default.
        self._cache: OrderedDict[bytes, str] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._compile_lock = threading.Lock()

    def compile(
        self,
        params: SamplingParams,
        reasoning: Reasoning | None = None,
        tools: ToolGrammar | None = None,
    ) -> str | None:
        """Returns the grammar for a form, for tool calls and for a limit on reasoning, or None."""
        form = params.structured_outputs
        has_budget = reasoning is not None and reasoning.budget is not None
        if form is None and tools is None and not has_budget:
            return None
        request: dict[str, Any] = {"answer": None, "reasoning": None, "calls": None}
        names = []  # what the caller calls the parts of the grammar
        if form is not None:
            names.append(f"structured_outputs.{form.kind}")
            request["answer"] = self._checked_answer(form)
        if tools is not None:
            names.append("tools")
            self._check_size("tools", tools.schema)
            _check_schema("tools", tools.schema, self._limits.schema_depth)
            if tools.format is None:
                request["answer"] = {
                    "kind": "json",
                    "source": tools.schema,
                    "whitespace": self._whitespace,
                }
            else:
                request["calls"] = asdict(tools)
        if reasoning is not None:
            request["reasoning"] = asdict(reasoning)
        if has_budget:
            names.append("thinking_token_budget")
        name = " with ".join(names)
        if not self._family.stop_ids:
            raise InputError(
                f"{name} needs an end token. Name one as eos_token_id in hf_overrides."
            )
        return self._compile(name, request)

    def close(self) -> None:
        """Ends the child process, and with it any compilation in progress."""
        self.process.close()

    def _compile(self, name: str, request: dict[str, Any]) -> str:
        key = digest(json.dumps(request).encode())
        grammar = self._cached(key)
        if grammar is not None:
            return grammar
        with self._compile_lock:
            # Another thread may have compiled the same grammar while this one waited.
            grammar = self._cached(key) or self._compile_in_child(name, request)
            with self._cache_lock:
                self._cache[key] = grammar
                if len(self._cache) > _CACHED_GRAMMARS:
                    self._cache.popitem(last=False)
        return grammar

    def _cached(self, key: bytes) -> str | None:
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _checked_answer(self, form: StructuredOutputsParams) -> dict[str, Any]:
        name = f"structured_outputs.{form.kind}"
        source = {"type": "object"} if form.json_object else getattr(form, form.kind)
        if not isinstance(source, str):
            source = json.dumps(source, ensure_ascii=False, separators=(",", ":"))
        self._check_size(name, source + (form.whitespace_pattern or ""))
        if form.kind in ("json", "structural_tag"):
            _check_schema(name, source, self._limits.schema_depth)
        whitespace = self._whitespace
        if form.disable_any_whitespace:
            whitespace = ""
        elif form.whitespace_pattern is not None:
            whitespace = form.whitespace_pattern
        if form.kind in ("json", "json_object") and whitespace != "":
            _warn_once_of_unbounded_whitespace()
        return {"kind": form.kind, "source": source, "whitespace": whitespace}

    def _check_size(self, name: str, source: str) -> None:
        size = len(source.encode())
        if size > self._limits.schema_bytes:
            raise InputError(
                f"{name} has {size} bytes, "
                f"but limits.schema_bytes allows {self._limits.schema_bytes}."
            )

    def _compile_in_child(self, name: str, request: dict[str, Any]) -> str:
        seconds = self._limits.compile_seconds
        try:
            reply = self.process.call(request, seconds)
        except WorkerTimeoutError:
            raise InputError(
                f"{name} took more than limits.compile_seconds of {seconds:g} s to compile. "
                "Simplify it, or raise the limit."
            ) from None
        except WorkerError:
            raise InputError(
                f"{name} crashed the grammar compiler. Simplify it, or nest it less deeply."
            ) from None
        if "error" in reply:
            raise InputError(f"{name} cannot be enforced: {reply['error']}")
        return str(reply["grammar"])


def can_bound_whitespace() -> bool:
    """Before 1.8, llguidance lets a whitespace pattern match again and again.

    Those releases are still allowed, because vLLM pins them and glibc 2.28 has no later wheels.
    """
    major, minor = version("llguidance").split(".")[:2]
    return (int(major), int(minor)) >= (1, 8)


@cache
def _warn_once_of_unbounded_whitespace() -> None:
    if not can_bound_whitespace():
        log.warning(
            "This llguidance cannot limit the whitespace in JSON, so a model may pad until "
            "max_tokens. Install llguidance 1.8 or newer, or set disable_any_whitespace."
        )


def _check_schema(name: str, source: str, max_depth: int) -> None:
    too_deep = InputError(
        f"{name} is nested deeper than limits.schema_depth of {max_depth}. Flatten it with $ref."
    )
    try:
        schema = json.loads(source)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InputError(f'{name} must be a JSON Schema object, such as {{"type": "object"}}.')
    if "x-guidance" in schema:
        raise InputError(f"{name} holds x-guidance, which can switch keywords off. Remove it.")
    containers: list[dict[str, Any] | list[Any]] = [schema]  # all those at one depth
    for _ in range(max_depth):
        children: list[Any] = []
        for container in containers:
            if isinstance(container, dict):
                _check_integers_are_exact(name, container)
                children += container.values()
            else:
                children += container
        containers = [child for child in children if isinstance(child, dict | list)]
        if not containers:
            return
    raise too_deep


def _check_integers_are_exact(name: str, schema: dict[str, Any]) -> None:
    values = [schema.get("const")]
    if isinstance(schema.get("enum"), list):
        values += schema["enum"]
    if any(isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER for value in values):
        raise InputError(f"{name} has a const or enum above 2**53. Write it as a string.")
