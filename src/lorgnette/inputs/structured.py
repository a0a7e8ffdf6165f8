"""From a schema, regex, choice or grammar to one that llguidance is known to take.

Each is tried in a worker process, which is this module run as a program: a compilation can be stopped in no other
way. Requests and replies are lines of JSON, of which the first describes the vocabulary.
"""

import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, cast

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from lorgnette.core.errors import InputError
from lorgnette.core.hashing import digest
from lorgnette.core.limits import Limits
from lorgnette.core.sampling import SamplingParams, StructuredOutputsParams
from lorgnette.engine.grammar import Vocabulary

if TYPE_CHECKING:
    from lorgnette.models.family import Family

_CACHED = 64
_WHITESPACE = r"[ ]|\n[ \t]{0,20}"  # enough to indent, too little to pad for ever
_LONGEST_REASON = 200  # characters; llguidance quotes its input
# Otherwise fixed text must be spelled as the tokenizer would, which normalizes it and finds special tokens in it.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'
_LITERALS = re.compile(
    r'(?:#|//).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/'
)  # of Lark: comments, strings and regexes
_BEYOND_TEXT = re.compile(
    r"<[^<>\s]*>|%llguidance(?!\s*\{\s*\})|\b(?:max_tokens|temperature|stop)\s*="
)


class GrammarCompiler:
    """Safe to call from many threads. They take turns at the worker, but a cached grammar waits for nobody."""

    def __init__(self, family: "Family", limits: Limits) -> None:
        self.worker: subprocess.Popen[bytes] | None = None
        self._family, self._limits = family, limits
        self._cache: OrderedDict[bytes, str] = OrderedDict()
        self._cache_lock, self._turn = threading.Lock(), threading.Lock()

    def compile(self, params: SamplingParams) -> str | None:
        if (form := params.structured_outputs) is None:
            return None
        if not self._family.stop_ids:
            raise InputError(
                "structured_outputs needs an end token. Name one as eos_token_id in hf_overrides."
            )
        whitespace = "" if form.disable_any_whitespace else form.whitespace_pattern
        request = json.dumps(
            [form.kind, self._source(form), whitespace, self._limits.compile_seconds]
        )
        key = digest(request.encode())
        if grammar := self._recall(key):
            return grammar
        with self._turn:
            grammar = self._recall(key) or self._try(request, f"structured_outputs.{form.kind}")
            with self._cache_lock:
                self._cache[key] = grammar
                if len(self._cache) > _CACHED:
                    self._cache.popitem(last=False)
        return grammar

    def close(self) -> None:
        """Ends the worker, and with it a compilation in progress. The next one starts another."""
        if worker := self.worker:
            worker.kill()
        with self._turn:
            self._retire()

    def _recall(self, key: bytes) -> str | None:
        with self._cache_lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _source(self, form: StructuredOutputsParams) -> str:
        limits, name = self._limits, f"structured_outputs.{form.kind}"
        given = {"type": "object"} if form.json_object else getattr(form, form.kind)
        source = (
            given
            if isinstance(given, str)
            else json.dumps(given, ensure_ascii=False, separators=(",", ":"))
        )
        if (size := len((source + (form.whitespace_pattern or "")).encode())) > limits.schema_bytes:
            raise InputError(
                f"{name} has {size} bytes, but limits.schema_bytes allows {limits.schema_bytes}."
            )
        if form.kind == "json":
            _check_schema(source, limits.schema_depth)
        return source

    def _try(self, request: str, name: str) -> str:
        try:
            reply = self._start() or self._ask(request)
        except (OSError, json.JSONDecodeError):
            if self._retire() == -signal.SIGALRM:
                cause = f"took more than limits.compile_seconds of {self._limits.compile_seconds:g} s to compile"
                raise InputError(f"{name} {cause}. Simplify it, or raise the limit.") from None
            raise InputError(
                f"{name} crashed the grammar compiler. Simplify it, or nest it less deeply."
            ) from None
        except BaseException:
            self._retire()  # or the unread reply would answer the next request
            raise
        if "error" in reply:
            raise InputError(f"{name} cannot be enforced: {reply['error']}")
        return reply["grammar"]

    def _start(self) -> dict[str, str]:
        """Empty, unless the worker cannot read the tokenizer."""
        if self.worker is not None and self.worker.poll() is None:
            return {}
        self._retire()
        # Not multiprocessing, which would run the user's script again. A session of its own leaves Ctrl-C to us.
        command = [sys.executable, "-P", "-m", __name__]
        self.worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._end = weakref.finalize(self, _end, self.worker)
        if reply := self._ask(json.dumps(Vocabulary.describe(self._family))):
            self._retire()
        return reply

    def _ask(self, request: str) -> dict[str, str]:
        worker = cast("subprocess.Popen[bytes]", self.worker)
        requests, replies = cast(IO[bytes], worker.stdin), cast(IO[bytes], worker.stdout)
        requests.write(request.encode() + b"\n")
        requests.flush()
        return dict(json.loads(replies.readline()))

    def _retire(self) -> int | None:
        """Returns the worker's exit status."""
        worker, self.worker = self.worker, None
        return self._end() if worker else None


def _end(worker: "subprocess.Popen[bytes]") -> int:
    with suppress(BrokenPipeError), worker:
        worker.kill()
    return worker.wait()


def _check_schema(source: str, deepest: int) -> None:
    too_deep = f"structured_outputs.json is nested deeper than limits.schema_depth of {deepest}. Flatten it with $ref."
    try:
        schema = json.loads(source)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"structured_outputs.json is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InputError(
            'structured_outputs.json must be a JSON Schema object, such as {"type": "object"}.'
        )
    if "x-guidance" in schema:
        raise InputError(
            "structured_outputs.json holds x-guidance, which can switch keywords off. Remove it."
        )
    level: list[Any] = [schema]
    for _ in range(deepest):
        for outer in level:
            if isinstance(outer, dict):
                _check_exact(outer.get("const"), outer.get("enum"))
        inner = (
            each
            for outer in level
            for each in (outer.values() if isinstance(outer, dict) else outer)
        )
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return
    raise InputError(too_deep)


def _check_exact(const: object, enum: object) -> None:
    """llguidance keeps numbers as floats."""
    for value in (const, *(enum if isinstance(enum, list) else ())):
        if isinstance(value, int) and abs(value) > 2**53:
            raise InputError(
                "structured_outputs.json has a const or enum above 2**53. Write it as a string."
            )


def _lark(kind: str, source: str, whitespace: str | None) -> str:
    if kind == "regex":
        return f"start: /{regex_to_lark(source)}/"
    if kind == "choice":
        # One terminal, because the parser limits how many alternatives a rule may have.
        choices = " | ".join(
            json.dumps(choice, ensure_ascii=False) for choice in json.loads(source)
        )
        return "start: CHOICE\nCHOICE: " + choices.replace("\x7f", r"\u007f")
    if kind == "grammar":
        lark = any_to_lark(source)
        if found := _BEYOND_TEXT.search(_LITERALS.sub("", lark)):
            raise ValueError(
                f"{found[0]} is not supported. Describe text alone, without special tokens or options."
            )
        return lark
    spacing = (
        {"whitespace_flexible": False}
        if whitespace == ""
        else {"whitespace_pattern": whitespace or _WHITESPACE}
    )
    return "start: %json " + json.dumps(json.loads(source) | {"x-guidance": spacing})


def _reason(error: Exception) -> str:
    """Without llguidance's pointers into the Lark that `_lark` wrote, and without its middle if it is long."""
    text = " ".join(re.split(r"\n\s*\d+ \||<non-verbose/>", str(error))[0].split())
    text = text.removeprefix("at 1(8): ").replace("NoExtensionBias", "no text matches it")
    return (
        text
        if len(text) <= _LONGEST_REASON
        else f"{text[: _LONGEST_REASON // 2]}...{text[-_LONGEST_REASON // 2 :]}"
    )


def _leave_with_parent() -> None:
    hangup = select.poll()
    hangup.register(0, select.POLLHUP)
    hangup.poll()
    os._exit(0)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    # Unhandled, the alarm kills this process even in the middle of native code.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    vocabulary = None
    for line in sys.stdin.buffer:
        reply = {}
        try:
            if vocabulary is None:
                vocabulary = Vocabulary(*json.loads(line))
            else:
                kind, source, whitespace, seconds = json.loads(line)
                signal.setitimer(signal.ITIMER_REAL, seconds)
                grammar = LLMatcher.grammar_from_lark(
                    _lark(kind, source, whitespace) + _ANY_SPELLING
                )
                vocabulary.constraint(grammar)
                reply = {"grammar": grammar}
        except Exception as error:
            reply = {
                "error": ("" if vocabulary else "the model's tokenizer is not supported: ")
                + _reason(error)
            }
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
