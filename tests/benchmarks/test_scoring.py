import math

import pytest
import torch
from PIL import Image

from benchmarks import reference, tables
from benchmarks.job import Answer, Run
from benchmarks.pages import Page
from benchmarks.scoring import first_difference, forced_failures, free_failures, word_f1

PAGE = Page("p", Image.new("RGB", (2, 2)), "a b")


def test_word_f1_counts_repeats_and_ignores_markup_case_and_order():
    assert (
        word_f1("<text><loc_1>Fine example</text><otsl><fcel>a<fcel>b", "b a \ufb01ne exam\x02ple")
        == 1
    )
    assert word_f1("a a a b", "a b c") == pytest.approx(4 / 7)
    assert word_f1("", "a") == 0
    assert word_f1("a", " \n") is None


def test_the_gate_passes_at_its_limits_and_fails_past_them():
    assert forced_failures(0.99, 0.003) == []
    assert [len(forced_failures(*pair)) for pair in [(0.9899, 0), (1, 0.0031), (1, math.nan)]] == [
        1,
        1,
        1,
    ]
    assert free_failures([("a", 0.03), ("b", -0.021)]) == []
    assert "on a," in free_failures([("a", 0.031), ("b", -0.031)])[0]
    assert "on average" in free_failures([("a", 0.006), ("b", 0.005)])[0]


def test_first_difference():
    assert [first_difference([1, 2], other) for other in ([1, 2], [1, 3], [1], [1, 2, 3])] == [
        None,
        1,
        1,
        2,
    ]


def test_a_stored_reference_gives_the_exact_kl_and_refuses_other_pages(tmp_path):
    generator = torch.Generator().manual_seed(0)
    exact = 4 * torch.randn(200, 1000, generator=generator)
    ours = exact + 0.1 * torch.randn(200, 1000, generator=generator)
    path, about, answer = (
        tmp_path / "reference",
        reference.identity("m", [PAGE]),
        Answer(1, [5], [6], "a"),
    )
    reference.write(path, about, [answer], [reference.compress(exact)])
    wanted = torch.nn.functional.kl_div(
        ours.log_softmax(-1), exact.softmax(-1), reduction="batchmean"
    )
    found = reference.divergence(reference.read_logprobs(path, 0), ours).mean()
    assert float(found) == pytest.approx(float(wanted), rel=0.005)
    assert reference.read_answers(path, about) == [answer]
    with pytest.raises(SystemExit, match="its pages"):
        reference.read_answers(
            path, reference.identity("m", [Page("p", Image.new("RGB", (2, 2), "red"), "")])
        )


def test_the_summary_is_per_page_and_relative_to_lorgnette():
    ours = Run(
        "",
        1,
        10,
        {"encode": 4, "prefill": 2, "decode": 3},
        10**9,
        [Answer(1, [5], [6, 7], "a b")] * 2,
    )
    theirs = Run("", 1, 45, {}, 10**9, [Answer(1, [5], [6, 7], "a b"), Answer(1, [5], [6, 8], "c")])
    summary = tables.summary([PAGE] * 2, {"lorgnette": ours, "other": theirs}).replace(" ", "")
    for row in (
        "Secondsapage|5.00|22.50",
        "encode+prefill|3.00|-",
        "other|0.50|-",
        "F1|1.0000|0.5000",
        "'s|1.00|4.50",
    ):
        assert row in summary
    assert tables.differences([PAGE] * 2, ours, theirs) == ["p: the output differs from token 1"]
