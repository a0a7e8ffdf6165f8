"""One request's long lists must not hold up the engine's thread, which serves everyone.

Work is counted in executed lines of Python, which no other load on the machine can change.
"""

import gc
import itertools
import sys
from dataclasses import replace

import pytest

from engine_harness import EngineHarness
from lorgnette import EngineArgs, SamplingParams
from lorgnette.engine.detokenizer import Detokenizer
from lorgnette.engine.sampling.planner import Planner, SamplingRules
from lorgnette.engine.stopping import StopStrings
from oracle import conversation
from tiny import make_tokenizer


def count_lines(function, *args):
    """Returns how many lines of Python a call executes."""
    counter = itertools.count()

    def trace(frame, event, arg):
        if event == "line":
            next(counter)
        return trace

    previous = sys.gettrace()
    gc.disable()  # A collection would run the finalizers of other tests' objects.
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
        gc.enable()
    return next(counter)


@pytest.fixture
def harness(tiny_lm):
    return EngineHarness(EngineArgs(tiny_lm))


def ask(harness, request_id, **options):
    return harness.chat_request(request_id, conversation("Read.", []), SamplingParams(**options))


def test_the_choices_of_a_request_share_what_is_built_from_its_lists(harness):
    options = {
        "allowed_token_ids": list(range(100)),
        "logit_bias": dict.fromkeys(range(100), 1.0),
        "bad_words": ["ab", "c"],
        "stop": ["xyz"],
        "stop_token_ids": [200],
    }
    harness.engine.add(ask(harness, "a", n=4, **options))
    harness.engine.step()
    first, *others = harness.engine._requests.by_id["a"].choices.values()
    assert len(others) == 3
    edits = first.planner.plan([]).edits
    for planner, completion in others:
        assert planner.plan([]).edits.allowed is edits.allowed
        assert planner.plan([]).edits.bias is edits.bias
        assert planner._rules.bad_words is first.planner._rules.bad_words
        assert completion._stops is first.completion._stops
        assert completion._detokenizer._stop_strings is first.completion._stops.strings


def test_a_token_costs_the_same_however_many_bad_words_there_are():
    def lines_for_a_token(num_words):
        words = [(1, 2, 3)]
        for token in range(10, 10 + num_words):
            words += [(token,), (token, 4), (token, 2, 5)]
        rules = SamplingRules(SamplingParams(), [], vocab_size=5000, eos_ids=[], bad_words=words)
        planner = Planner(rules, seed=0, index=0)
        banned = planner.plan([7, 1, 2]).edits.banned  # This builds the nodes that it reaches.
        assert sorted(banned) == [3, *range(10, 10 + num_words)]
        return count_lines(planner.plan, [8, 1, 2])

    assert lines_for_a_token(4096) == lines_for_a_token(1)


def test_a_very_long_bad_word_costs_nothing_until_an_answer_follows_it():
    def lines_for_the_first_token(length):
        def plan():
            words = [(1,) * length]
            rules = SamplingRules(SamplingParams(), [], vocab_size=9, eos_ids=[], bad_words=words)
            Planner(rules, seed=0, index=0).plan([2])

        return count_lines(plan)

    assert lines_for_the_first_token(65_536) == lines_for_the_first_token(2)


@pytest.mark.parametrize("letter", ["a", "b"], ids=["held back", "released"])
def test_a_report_costs_the_same_however_many_and_long_the_stop_strings_are(letter):
    tokenizer = make_tokenizer().backend_tokenizer
    token = tokenizer.token_to_id(letter)

    def lines_for_a_report(count, length):
        params = SamplingParams(stop=["a" * length + f"{number:02}" for number in range(count)])
        detokenizer = Detokenizer(tokenizer, params, [], frozenset(), StopStrings(params.stop))
        for _ in range(1100):
            detokenizer.push(token)
            text = detokenizer.text
        assert len(text) == (1100 - length if letter == "a" else 1100)
        detokenizer.push(token)
        return count_lines(lambda: detokenizer.text)

    assert lines_for_a_report(64, 1022) == lines_for_a_report(1, 5)


def test_ending_a_request_costs_the_same_however_many_others_wait(harness):
    request = ask(harness, "")

    def lines_for_an_abort(num_requests):
        ids = [f"{num_requests} {number}" for number in range(num_requests)]
        for request_id in ids:
            harness.engine.add(replace(request, id=request_id))
        return count_lines(harness.engine.abort, ids[-1])

    assert lines_for_an_abort(2) == lines_for_an_abort(200)
