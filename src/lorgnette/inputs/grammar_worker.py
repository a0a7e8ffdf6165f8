"""The process in which `grammar_compiler.py` has each grammar written as Lark and tried."""

import json
import re
from collections.abc import Callable
from functools import partial

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from lorgnette.core.grammar import GrammarVocabulary, VocabularySpec
from lorgnette.inputs.decimal_patterns import without_lookaheads
from lorgnette.inputs.grammar_frame import framed
from lorgnette.inputs.structural_tags import structural_tag_to_lark
from lorgnette.system.child import Json, Parent, answer_calls

_DEFAULT_WHITESPACE = r"[ ]|\n[ \t]{0,20}"  # enough to indent, and too little to pad for ever
_LONGEST_REASON = 200  # in characters, since llguidance's errors quote its input
# Without this option, fixed text must be spelled as the tokenizer would spell it. The tokenizer
# normalizes text and finds special tokens in it, so the answer could differ from the grammar.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'
_POINTER_TO_JSON = re.compile(r"^at 1\(8\): |at \d+\(\d+\): (?=failed to compile JSON)")
_ADVICE_ON_ONE_OF = re.compile(r"Enable 'coerce_one_of'.*")  # Our callers cannot do that.
_LARK_COMMENT_STRING_OR_REGEX = re.compile(r'(?:#|//).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/')
# Special tokens, llguidance's options, and the attributes that would change how we sample.
_MORE_THAN_TEXT = re.compile(
    r"<[^<>\s]*>|%llguidance(?!\s*\{\s*\})|\b(?:max_tokens|temperature|stop)\s*="
)


def main(parent: Parent) -> None:
    answer_calls(parent, _start)


def _start(spec: Json) -> Callable[[Json], Json]:
    try:
        return partial(_compile, GrammarVocabulary(VocabularySpec(**spec)))
    except Exception as error:
        refusal = {"error": f"the model's tokenizer is not supported: {_reason(error)}"}
        return lambda _: refusal


def _compile(vocabulary: GrammarVocabulary, request: Json) -> Json:
    try:
        lark = _whole_lark(vocabulary, request["answer"], request["reasoning"], request["calls"])
        grammar = LLMatcher.grammar_from_lark(lark + _ANY_SPELLING)
        vocabulary.constraint(grammar)
    except Exception as error:
        return {"error": _reason(error)}
    return {"grammar": grammar}


def _whole_lark(
    vocabulary: GrammarVocabulary, answer: Json | None, reasoning: Json | None, calls: Json | None
) -> str:
    lark = None if answer is None else _to_lark(**answer)
    if lark is not None and reasoning is None and calls is None:
        return lark
    if calls is not None:
        is_xml = calls["format"]["is_xml"]
        calls["body"] = None if is_xml else _json_to_lark(calls["schema"], None)
    return framed(vocabulary.tokenizer, lark, reasoning, calls)


def _to_lark(kind: str, source: str, whitespace: str | None) -> str:
    """`whitespace` is the pattern between JSON's parts: None for the default, and "" for none."""
    if kind == "regex":
        return f"start: /{regex_to_lark(source)}/"
    if kind == "choice":
        # The choices form one terminal, because the parser limits the alternatives of a rule.
        strings = [json.dumps(choice, ensure_ascii=False) for choice in json.loads(source)]
        # JSON leaves the DEL character as it is, but Lark takes it only as an escape.
        return "start: CHOICE\nCHOICE: " + " | ".join(strings).replace("\x7f", r"\u007f")
    if kind == "structural_tag":
        return structural_tag_to_lark(source, partial(_json_to_lark, whitespace=whitespace))
    if kind == "grammar":
        lark = any_to_lark(source)
        unsupported = _MORE_THAN_TEXT.search(_LARK_COMMENT_STRING_OR_REGEX.sub("", lark))
        if unsupported:
            raise ValueError(
                f"{unsupported[0]} is not supported. "
                "Describe text alone, without special tokens or options."
            )
        return lark
    return "start: " + _json_to_lark(source, whitespace)


def _json_to_lark(source: str, whitespace: str | None) -> str:
    options: Json = {"whitespace_pattern": whitespace or _DEFAULT_WHITESPACE}
    if whitespace == "":
        options = {"whitespace_flexible": False}
    schema = json.loads(source, object_hook=without_lookaheads)
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _reason(error: Exception) -> str:
    """Shortens llguidance's message, and drops its pointers into Lark that the user never saw."""
    before_listing = re.split(r"\n\s*\d+ \||<non-verbose/>", str(error))[0]
    reason = _POINTER_TO_JSON.sub("", " ".join(before_listing.split()))
    reason = reason.replace("NoExtensionBias", "no text matches it")
    reason = _ADVICE_ON_ONE_OF.sub("Write anyOf in its place.", reason)
    if "Unimplemented keys" in reason or "Unknown format" in reason:
        reason = f"{reason.rstrip('.')}. Remove that from the schema, and check it in the client."
    if len(reason) <= _LONGEST_REASON:
        return reason
    half = _LONGEST_REASON // 2
    return f"{reason[:half]}...{reason[-half:]}"
