"""Each list and string of a request has a limit, which is checked before its items are read."""

import itertools
from functools import partial

import pytest

from lorgnette import EngineArgs, SamplingParams
from lorgnette.core.errors import InputError
from lorgnette.core.structured_outputs import StructuredOutputsParams
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.raw_request import RawRequest

CONTEXT = 256
HUGE = 10**9
LONGEST_MESSAGE = 300


class Unreadable:
    """Claims to be huge, and fails the test if anything goes through its items."""

    def __len__(self):
        return HUGE

    def __iter__(self):
        pytest.fail("The items were read before their number was checked.")

    keys = values = items = tolist = __iter__


class HugeList(Unreadable, list):
    pass


class HugeDict(Unreadable, dict):
    pass


class HugeString(str):
    """Claims to be huge, and fails the test if it is checked for valid Unicode."""

    def __len__(self):
        return HUGE

    def encode(self, *args):
        pytest.fail("The characters were read before their number was checked.")


@pytest.fixture(scope="module")
def frontend(tiny_vlm):
    frontend = Frontend(EngineArgs(tiny_vlm, max_model_len=CONTEXT))
    yield frontend
    frontend.close()


def prepare(frontend, prompt="a", params=None, copies=1, **others):
    plan = partial(frontend.reader.raw, prompt, {}, RequestScope())
    return frontend.prepare([RawRequest(plan, params, **others)] * copies, CONTEXT)


def assert_refused(words, function, *args, **options):
    with pytest.raises(InputError, match=words) as caught:
        function(*args, **options)
    assert len(str(caught.value)) < LONGEST_MESSAGE


@pytest.mark.parametrize(
    ("field", "value", "key"),
    [
        ("n", 10**5000, "choices"),
        ("stop", HugeList(), "stop_strings"),
        ("stop", HugeString("a"), "stop_string_length"),
        ("stop", [HugeString("a")], "stop_string_length"),
        ("stop_token_ids", HugeList(), "stop_token_ids"),
        ("stop_token_ids", itertools.repeat(1, 129), "stop_token_ids"),
        ("allowed_token_ids", HugeList(), "allowed_token_ids"),
        ("logit_bias", HugeDict(), "logit_bias"),
        ("bad_words", HugeList(), "bad_words"),
        ("bad_words", [HugeString("a")], "bad_words_length"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_huge_sampling_field_is_refused_unread(frontend, field, value, key):
    params = SamplingParams()
    setattr(params, field, value)
    assert_refused(f"limits.{key} allows", prepare, frontend, params=params)


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs", "max_tokens"])
def test_a_huge_number_is_not_repeated(frontend, field):
    params = SamplingParams(**{field: 10**4000})
    assert_refused(field, prepare, frontend, params=params)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("json", HugeString("{}")),
        ("json", {"enum": HugeList()}),
        ("json", {"anyOf": [{"properties": HugeDict()}]}),
        ("json", {HugeString("a"): 1}),
        ("regex", HugeString("a")),
        ("grammar", HugeString("a")),
        ("choice", HugeList()),
        ("choice", [HugeString("a")]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_huge_form_is_refused_unread(frontend, kind, form):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
    params.structured_outputs.regex = None
    setattr(params.structured_outputs, kind, form)
    assert_refused(f"{kind} has .*limits.schema_bytes", prepare, frontend, params=params)


@pytest.mark.parametrize(
    ("field", "at_limit", "past_limit"),
    [
        ("allowed_token_ids", [1, 2], [1, 2, 3]),
        ("logit_bias", {1: 1, 2: 1}, {1: 1, 2: 1, 3: 1}),
    ],
)
def test_a_limit_on_tokens_can_be_set(tiny_lm, field, at_limit, past_limit):
    frontend = Frontend(EngineArgs(tiny_lm, limits={field: 2}))
    (request,) = prepare(frontend, params=SamplingParams(**{field: at_limit}))
    assert getattr(request.params, field) == at_limit
    params = SamplingParams(**{field: past_limit})
    assert_refused(f"is 3, but limits.{field} allows 2", prepare, frontend, params=params)


def test_the_whole_vocabulary_may_be_named_and_repeated(frontend):
    vocabulary = list(range(frontend.family.decoder.vocab_size))
    biases = dict.fromkeys(vocabulary, 1)
    params = SamplingParams(allowed_token_ids=vocabulary * 3, logit_bias=biases)
    (request,) = prepare(frontend, params=params)
    assert set(request.params.allowed_token_ids) == set(vocabulary)
    assert request.params.logit_bias == biases


def test_the_prompts_of_a_call_share_their_lists(frontend):
    params = SamplingParams(allowed_token_ids=[1, 2], max_tokens=None)
    first, second = prepare(frontend, [5], params, copies=2)
    assert first.params.max_tokens == CONTEXT - 1
    assert first.params.allowed_token_ids is second.params.allowed_token_ids
    assert params.max_tokens is None
