"""Every answer that ends with "stop" has the form that was asked for."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import psutil
import pytest

from adapters import make_adapter
from lorgnette import LLM, EngineArgs, LoRARequest, SamplingParams
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.engine.grammar import ConstraintBuilder
from lorgnette.engine.sampling.cpu import sample_row
from lorgnette.engine.sampling.planner import Planner, SamplingRules
from lorgnette.inputs import grammar_compiler
from lorgnette.inputs.grammar_compiler import GrammarCompiler, can_bound_whitespace
from lorgnette.inputs.params import check_params
from lorgnette.models.registry import open_family
from lorgnette.sampling_params import StructuredOutputsParams
from oracle import Oracle, conversation
from tiny import END, picture

INVOICE = {
    "type": "object",
    "properties": {
        "number": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "seller": {"type": "string", "maxLength": 12},
        "paid": {"type": "boolean"},
        "amounts": {
            "type": "array",
            "items": {"$ref": "#/$defs/amount"},
            "minItems": 1,
            "maxItems": 3,
        },
    },
    "required": ["number", "seller", "paid", "amounts"],
    "additionalProperties": False,
    "$defs": {"amount": {"type": "integer", "minimum": 1, "maximum": 999}},
}
CHOICES = ["yes", "yes, 发票", f'"{END}<image>\n\x7f']
SLOW = {"choice": [f"item {index * 7919}" for index in range(60_000)]}  # about a second


def is_invoice(text):
    return jsonschema.Draft202012Validator(INVOICE).is_valid(json.loads(text))


FORMS = [
    ({"json": INVOICE}, is_invoice),
    (
        {"json": json.dumps(INVOICE), "disable_any_whitespace": True},
        lambda text: is_invoice(text) and "\n" not in text,
    ),
    ({"json": INVOICE["$defs"]["amount"]}, lambda text: 1 <= json.loads(text) <= 999),
    ({"regex": r"\d{2}/[a-c]{1,4}é"}, re.compile(r"\d{2}/[a-c]{1,4}é").fullmatch),
    ({"choice": CHOICES}, CHOICES.__contains__),
    (
        {"grammar": 'start: "<b>" /[0-9<>]/ ("+" /[0-9]/)?'},
        re.compile(r"<b>[0-9<>](\+\d)?").fullmatch,
    ),
    ({"grammar": 'root ::= "a" digit digit\ndigit ::= [0-9]'}, re.compile(r"a\d\d").fullmatch),
]


def asking(form, **options):
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(**form), **{"max_tokens": 600} | options
    )


@pytest.fixture(scope="module")
def family(tiny_lm):
    return open_family(EngineArgs(tiny_lm))


@pytest.fixture
def compiler(family):
    made = []

    def make(**limits):
        made.append(GrammarCompiler(family, Limits(**limits)))
        return made[-1]

    yield make
    for grammars in made:
        grammars.close()


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    return LLM(tiny_vlm)


@pytest.mark.parametrize(
    ("regex", "options", "text", "finish_reason"),
    [
        ("ab;cd", {"stop": ";"}, "ab", "stop"),
        ("ab;cd", {"stop": ";", "include_stop_str_in_output": True}, "ab;", "stop"),
        ("fgh", {"stop_token_ids": [70]}, "f", "stop"),
        ("a{1,5}", {"min_tokens": 9}, "aaaaa", "stop"),
        ("a{1,5}", {"ignore_eos": True}, "aaaaa", "stop"),
        ("[a-z]{3}", {"allowed_token_ids": [70]}, "ggg", "stop"),
        ("[ab]{3}", {"bad_words": ["a"]}, "bbb", "stop"),
        ("ab", {"bad_words": ["b"]}, "a", "error"),
    ],
)
def test_stops_and_bans_act_beside_a_form(llm, regex, options, text, finish_reason):
    (answer,) = llm.generate("a", asking({"regex": regex}, **options))[0].outputs
    assert (answer.text, answer.finish_reason) == (text, finish_reason)


def test_a_trigger_in_free_text_goes_on_as_its_structure(llm):
    structure = {"begin": "<f=a>", "schema": {"const": 7}, "end": "</f>"}
    tag = json.dumps({"structures": [structure], "triggers": ["<"]})
    (opening,) = llm.get_tokenizer().encode("<")
    params = asking({"structural_tag": tag}, logit_bias={opening: 100}, max_tokens=20)
    assert llm.generate("a", params)[0].outputs[0].text == "<f=a>7</f>" * 2
    with pytest.raises(InputError, match="only one form"):
        llm.generate("a", asking({"structural_tag": '{"format": {}}'}))


def test_forms_hold_beside_adapters_and_leave_their_batch_mates_alone(llm, tiny_vlm, tmp_path):
    make_adapter(Oracle(tiny_vlm).model, tmp_path, target_modules="all-linear")
    loras = [None, LoRARequest("a", 1, tmp_path)]
    chat = conversation("what is in the picture?", [picture(90, 90)])
    free = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    alone = [
        llm.chat(chat, free, use_tqdm=False, lora_request=lora)[0].outputs[0].token_ids
        for lora in loras
    ]
    assert alone[0] != alone[1]

    formed = [asking(form, n=4, seed=2, skip_special_tokens=False) for form, _ in FORMS]
    # Each kind of request runs once without the adapter and once with it.
    params = [kind for kind in [free, *formed] for _ in loras]
    outputs = llm.chat(
        [chat] * len(params), params, use_tqdm=False, lora_request=loras * (len(FORMS) + 1)
    )
    assert [output.outputs[0].token_ids for output in outputs[:2]] == alone
    for index, output in enumerate(outputs[2:]):
        _, has_form = FORMS[index // 2]
        for answer in output.outputs:
            assert answer.finish_reason == "stop"
            assert has_form(answer.text), answer.text
    assert len({answer.text for answer in outputs[2].outputs}) == 4


def answer(llm, form, favoured, **options):
    bias = {llm.get_tokenizer().convert_tokens_to_ids(token): 100 for token in favoured}
    params = asking(form, seed=0, logit_bias=bias, **options)
    (output,) = llm.generate("a", params, use_tqdm=False)
    return output.outputs[0]


@pytest.mark.parametrize(("version", "warnings"), [("1.7.6", 1), ("1.8.0", 0), ("1.10.0", 0)])
def test_unbounded_whitespace_is_warned_of_once(compiler, monkeypatch, caplog, version, warnings):
    monkeypatch.setattr(grammar_compiler, "version", lambda _: version)
    grammar_compiler._warn_once_of_unbounded_whitespace.cache_clear()
    grammars = compiler()
    grammars.compile(asking({"json": INVOICE}))
    grammars.compile(asking({"json_object": True}))
    assert caplog.text.count("cannot limit the whitespace") == warnings


@pytest.mark.skipif(not can_bound_whitespace(), reason="llguidance is older than 1.8")
def test_a_model_that_wants_to_pad_or_to_stop_still_completes_the_form(llm):
    output = answer(llm, {"json": INVOICE}, ["Ġ", "Ċ", "ĊĊ", END, "<|turn|>"])
    assert output.finish_reason == "stop"
    assert is_invoice(output.text)
    assert json.loads(answer(llm, {"json_object": True}, ["}", END]).text) == {}
    tabbed = answer(llm, {"json": {"const": [1]}, "whitespace_pattern": r"\t{1,2}"}, ["ĉ"])
    assert tabbed.text.strip() == "[\t\t1\t\t]"


def test_the_engines_option_allows_no_whitespace(tiny_vlm):
    compact = LLM(tiny_vlm, structured_outputs_config={"disable_any_whitespace": True})
    assert answer(compact, {"json": {"const": [1, 2]}}, ["Ġ"]).text == "[1,2]"


def test_an_answer_cut_short_says_so(llm):
    assert answer(llm, {"json": INVOICE}, [], max_tokens=5).finish_reason == "length"


def test_a_grammar_without_an_end_never_stops(llm):
    endless = {"grammar": 'start: "a" never\nnever: "b" never'}
    assert answer(llm, endless, [], max_tokens=5).finish_reason != "stop"


def test_a_failed_matcher_or_a_banned_row_gives_no_token(family, compiler):
    grammar = compiler().compile(asking({"regex": "a*"}))
    prepared = ConstraintBuilder(family).prepare(grammar).result()
    tokenizer = family.checkpoint.tokenizer
    logits = np.zeros(family.decoder.vocab_size, np.float32)
    rules = SamplingRules(SamplingParams(), [], vocab_size=len(logits), eos_ids=family.stop_ids)

    def sample(constraint, logits):
        planner = Planner(rules, seed=0, index=0, constraint=constraint)
        return sample_row(logits, planner.plan([])).token_id

    failed = prepared.copy()
    assert not failed.consume(tokenizer.token_to_id("b"))
    assert sample(failed, logits) is None
    assert sample(prepared.copy(), np.where(prepared.allowed(), -np.inf, logits)) is None
    assert sample(prepared.copy(), logits) in {tokenizer.token_to_id("a"), *family.stop_ids}


def test_constraints_are_shared_bounded_and_leave_no_thread(family):
    grammars = ConstraintBuilder(family)
    first = grammars.prepare('start: "a"')
    assert grammars.prepare('start: "a"') is first
    assert grammars.prepare("start: (").exception()
    for index in range(20):
        grammars.prepare(f'start: "{index}"').result()
    assert grammars.prepare('start: "a"').result() is not first.result()
    for thread in threading.enumerate():
        if thread.name == "lorgnette-grammars":
            thread.join(10)
            assert not thread.is_alive()


def test_what_cannot_be_enforced_is_refused_with_the_reason(llm):
    lenient = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    for form, words in [
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "Schema object"),
        ({"json": "[" * 100_000}, "limits.schema_depth"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/absent"}}, "absent"),
        ({"json": {"enum": [2**53 + 1]}}, "as a string"),
        ({"json": lenient}, "x-guidance"),
        ({"grammar": f"start: %json {json.dumps(lenient)}"}, "uniqueItems"),
        ({"grammar": f'start: "a" {END} "b"'}, "special tokens"),
        ({"grammar": "start: x\nx[max_tokens=2]: /a+/"}, "max_tokens"),
        ({"regex": "a" * 1000 + "("}, "unclosed group"),
        ({"regex": r"[^\s\S]"}, "no text matches"),
    ]:
        with pytest.raises(InputError, match=words) as caught:
            llm.generate("a", asking(form), use_tqdm=False)
        assert len(str(caught.value)) < 300
    assert answer(llm, {"choice": ["fine"]}, []).text == "fine"


@pytest.mark.parametrize(
    ("key", "make"),
    [
        ("choices", lambda size: {"n": size}),
        ("stop_strings", lambda size: {"stop": ["a"] * size}),
        ("stop_string_length", lambda size: {"stop": "a" * size}),
        ("bad_words", lambda size: {"bad_words": ["a"] * size}),
        ("bad_words_length", lambda size: {"bad_words": ["a", "b" * (size - 1)]}),
        ("stop_token_ids", lambda size: {"stop_token_ids": [1] * size}),
    ],
)
def test_limits_on_parameters(family, key, make):
    for limits in (Limits(), Limits(**{key: 2000})):
        limit = getattr(limits, key)
        check_params(SamplingParams(**make(limit)), family, 20, limits)
        with pytest.raises(InputError, match=f"is {limit + 1}, but limits.{key} allows {limit}"):
            check_params(SamplingParams(**make(limit + 1)), family, 20, limits)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}


def padded(size):
    return '{"title":"é"}'.ljust(size - 1)


@pytest.mark.parametrize(("key", "make"), [("schema_depth", nested), ("schema_bytes", padded)])
def test_limits_on_schemas(compiler, key, make):
    grammars = compiler()
    limit = getattr(Limits(), key)
    assert grammars.compile(asking({"json": make(limit)}))
    with pytest.raises(InputError, match=f"limits.{key}"):
        grammars.compile(asking({"json": make(limit + 1)}))


def test_a_slow_compilation_is_killed_and_the_next_one_works(compiler):
    grammars = compiler(compile_seconds=0.15)
    assert grammars.compile(SamplingParams()) is None
    assert grammars.process.worker is None
    assert grammars.compile(asking({"regex": "a"}))
    worker = grammars.process.worker
    with pytest.raises(InputError, match=r"limits\.compile_seconds of 0\.15"):
        grammars.compile(asking(SLOW))
    assert worker.process.poll() is not None
    assert grammars.compile(asking({"regex": "b"}))


def test_threads_get_their_own_grammars_from_a_bounded_cache(compiler):
    grammars = compiler()
    asked = [asking({"regex": f"x{index}y"}) for index in range(100)]
    with ThreadPoolExecutor(8) as pool:
        for index, grammar in enumerate(pool.map(grammars.compile, asked)):
            assert f"x{index}y" in grammar
    grammars.close()
    assert grammars.compile(asked[-1])
    with pytest.raises(InputError):  # It has left the cache, and there is no compiler any more.
        grammars.compile(asked[0])


def test_the_worker_imports_no_torch(compiler):
    grammars = compiler()
    grammars.compile(asking({"regex": "a"}))
    libraries = psutil.Process(grammars.process.worker.pid).memory_maps()
    assert not [library for library in libraries if "libtorch" in library.path]
