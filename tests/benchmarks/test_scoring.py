import math
from dataclasses import replace

import pytest
import torch
from PIL import Image

from benchmarks import reference, tables
from benchmarks.job import Answer, Run
from benchmarks.pages import Page
from benchmarks.scoring import (
    PageLoss,
    first_difference,
    forced_failures,
    free_failures,
    word_f1,
    word_scores,
)

PAGE = Page("p", Image.new("RGB", (2, 2)), "a b")


def test_word_f1_counts_repeats_and_ignores_markup_case_and_order():
    doctags = "<text><loc_1>Fine example</text><otsl><fcel>a<fcel>b"
    assert word_f1(doctags, "b a \ufb01ne example") == 1
    assert word_f1("a a a b", "a b c") == pytest.approx(4 / 7)
    assert word_f1("", "a") == 0
    assert word_f1("a", " \n") is None


@pytest.mark.parametrize(
    ("doctags", "text_layer"),
    [
        ("<ordered_list><list_item>tide</list_item></ordered_list>", "tide"),
        ("<checkbox_selected>tide</checkbox_selected>", "tide"),
        ("<code>vector<int> tide</code>", "vector<int> tide"),
        ("<text>tide</text><text><loc_1", "tide"),
    ],
)
def test_only_the_words_that_the_model_wrote_are_scored(doctags, text_layer):
    assert word_f1(doctags, text_layer) == 1


def test_word_scores():
    scores = word_scores("<text>high tide</text>", "high tide at noon")
    assert scores == pytest.approx((1, 0.5, 2 / 3))
    assert word_scores("<text>tide</text>", "") is None


def test_the_gate_passes_at_its_limits_and_fails_past_them():
    assert forced_failures(agreement=0.99, kl=0.003) == []
    assert len(forced_failures(agreement=0.9899, kl=0)) == 1
    assert len(forced_failures(agreement=1, kl=0.0031)) == 1
    assert len(forced_failures(agreement=1, kl=math.nan)) == 1
    assert free_failures([PageLoss("a", 0.03), PageLoss("b", -0.021)]) == []
    assert "on a," in free_failures([PageLoss("a", 0.031), PageLoss("b", -0.031)])[0]
    assert "on average" in free_failures([PageLoss("a", 0.006), PageLoss("b", 0.005)])[0]


@pytest.mark.parametrize(
    ("other", "index"), [([1, 2], None), ([1, 3], 1), ([1], 1), ([1, 2, 3], 2)]
)
def test_first_difference(other, index):
    assert first_difference([1, 2], other) == index


def test_a_stored_reference_gives_the_exact_kl_and_refuses_other_pages(tmp_path):
    generator = torch.Generator().manual_seed(0)
    exact = 4 * torch.randn(200, 1000, generator=generator)
    ours = exact + 0.1 * torch.randn(200, 1000, generator=generator)
    path = tmp_path / "reference"
    identity = reference.identity("m", [PAGE])
    answer = Answer(prompt_tokens=1, prompt_ids=[5], token_ids=[6], text="a")
    reference.write(path, identity, [answer], [reference.compress(exact)])

    expected = torch.nn.functional.kl_div(
        ours.log_softmax(-1), exact.softmax(-1), reduction="batchmean"
    )
    found = reference.divergence(reference.read_logprobs(path, 0), ours).mean()
    assert float(found) == pytest.approx(float(expected), rel=0.005)
    assert reference.read_answers(path, identity) == [answer]

    other_page = Page("p", Image.new("RGB", (2, 2), "red"), "")
    with pytest.raises(SystemExit, match="its pages"):
        reference.read_answers(path, reference.identity("m", [other_page]))


def test_the_summary_is_per_page_and_relative_to_lorgnette():
    right = Answer(prompt_tokens=1, prompt_ids=[5], token_ids=[6, 7], text="a b")
    wrong = replace(right, token_ids=[6, 8], text="c")
    stages = {"encode": 4, "prefill": 2, "decode": 3}
    ours = Run("", load_seconds=1, seconds=10, stages=stages, peak_bytes=0, answers=[right, right])
    theirs = replace(ours, seconds=45, stages={}, answers=[right, wrong])

    summary = tables.summary([PAGE, PAGE], {"lorgnette": ours, "other": theirs}).replace(" ", "")
    assert "Secondsapage|5.00|22.50" in summary
    assert "encode+prefill|3.00|-" in summary
    assert "other|0.50|-" in summary
    assert "WordF1|1.0000|0.5000" in summary
    assert "Timeoverlorgnette's|1.00|4.50" in summary
    assert tables.differences([PAGE, PAGE], ours, theirs) == ["p: the output differs from token 1"]
