from xml.etree import ElementTree

import pytest

from benchmarks import limits, report
from benchmarks.job import Answer, Run

PEAKS = {"int8": 1000, "float32": 100, "memory": 10}


def test_shares_count_only_the_work_that_was_done():
    counts = {
        "tile_operations": 500,
        "layer_weights": 50,
        "head_weights": 50,
        "key_operations": 0,
        "key_bytes": 1,
        "mm_cache_queries": 5,
        "mm_cache_hits": 1,
        "decode_steps": 10,
        "spec_decode_num_draft_tokens": 0,
        "spec_decode_num_accepted_tokens": 0,
    }
    answer = Answer(prompt_tokens=15, prompt_ids=None, token_ids=[0] * 11, text="", cached_tokens=5)
    stages = {"encode": 4, "prefill": 4, "decode": 120}
    run = Run(
        description="",
        load_seconds=0,
        seconds=0,
        stages=stages,
        peak_bytes=0,
        answers=[],
        passes=[answer],
        counts=counts,
    )
    assert limits.shares(run, PEAKS) == pytest.approx({"encode": 0.5, "prefill": 0.25, "decode": 1})


def test_docs_change_only_between_the_markers(tmp_path):
    workload = {
        "name": "R&D",
        "ours": {"seconds": 2, "tokens": 9, "f1": None},
        "llama": {"seconds": 9, "tokens": 9, "f1": None},
        "shares": {"encode": 0.5, "prefill": 0.5, "decode": 0.5},
    }
    results = {
        "setting": "A CPU.",
        "peaks": PEAKS,
        "startup": {"convert": 3, "torch": 2},
        "rows": [workload],
    }
    page = tmp_path / "performance.md"
    page.write_text("Before\n<!-- speed -->\nstale\n<!-- /speed -->\nAfter\n")
    report.write_docs(results, tmp_path)

    text = page.read_text()
    assert text.startswith("Before\n<!-- speed -->\n")
    assert text.endswith("<!-- /speed -->\nAfter\n")
    assert "4.50" in text
    assert "stale" not in text
    assert "R&D" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()

    page.write_text("No markers")
    with pytest.raises(SystemExit, match="needs"):
        report.write_docs(results, tmp_path)
