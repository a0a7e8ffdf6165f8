from xml.etree import ElementTree

import pytest

from benchmarks import limits, report
from benchmarks.job import Answer, Run

PEAKS = {"int8": 1000, "float32": 100, "memory": 10}
COUNTS = {
    "decode_steps": 10,
    "spec_decode_num_draft_tokens": 0,
    "spec_decode_num_accepted_tokens": 0,
}


def test_shares_count_only_the_work_that_was_done():
    sizes = {
        "tile_operations": 500,
        "layer_weights": 50,
        "head_weights": 50,
        "key_operations": 0,
        "key_bytes": 1,
    }
    counts = COUNTS | sizes | {"mm_cache_queries": 5, "mm_cache_hits": 1}
    answer = Answer(15, None, [0] * 11, "", cached_tokens=5)
    run = Run("", 0, 0, {"encode": 4, "prefill": 4, "decode": 120}, 0, [answer], counts)
    assert limits.shares(run, PEAKS) == pytest.approx({"encode": 0.5, "prefill": 0.25, "decode": 1})


def test_docs_change_only_between_the_markers(tmp_path):
    ours, llama = ({"seconds": seconds, "tokens": 9, "f1": None} for seconds in (2, 9))
    row = {
        "name": "R&D",
        "ours": ours,
        "llama": llama,
        "shares": dict.fromkeys(["encode", "prefill", "decode"], 0.5),
    }
    results = {
        "setting": "A CPU.",
        "peaks": PEAKS,
        "startup": {"convert": 3, "torch": 2},
        "rows": [row],
    }
    page = tmp_path / "performance.md"
    page.write_text("Before\n<!-- speed -->\nstale\n<!-- /speed -->\nAfter\n")
    report.write_docs(results, tmp_path)
    text = page.read_text()
    assert text.startswith("Before\n<!-- speed -->\n") and text.endswith("<!-- /speed -->\nAfter\n")
    assert "4.50" in text and "stale" not in text
    assert "R&D" in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()
    page.write_text("No markers")
    with pytest.raises(SystemExit, match="needs"):
        report.write_docs(results, tmp_path)
