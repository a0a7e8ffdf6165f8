"""What is particular to Ovis: its grids, its formatters, and its visual table."""

import functools
import json

import numpy as np
import pytest
import torch

from adapters import make_adapter
from engine_harness import EngineHarness
from families.ovis import CASES, FORMATTERS, best_grid
from lorgnette import EngineArgs, SamplingParams
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.models.registry import open_family
from oracle import conversation
from tiny import picture

ORIGINALS = {"ovis1.6-gemma2": "gemma2", "ovis1.6-llama": "llama", "ovis2": "qwen2"}
TOKENS = [70, 71, 72, 73]
# Width and height; then rows, columns and decoder rows for Ovis1.6, Ovis2 and Ovis2 -hf.
EXAMPLES = {
    (300, 300): [(1, 1, 199), (1, 1, 259), (1, 1, 259)],
    (448, 448): [(2, 2, 986), (1, 1, 259), (1, 1, 259)],
    (640, 480): [(2, 2, 986), (2, 2, 1286), (2, 2, 1286)],
    (800, 400): [(1, 2, 592), (1, 2, 772), (2, 1, 772)],
    (1024, 1024): [(3, 3, 1971), (3, 3, 2571), (3, 3, 2571)],
    (1920, 1080): [(2, 4, 1774), (2, 4, 2314), (4, 3, 3342)],
    (1240, 1754): [(3, 3, 1971), (3, 3, 2571), (3, 4, 3342)],
    (3000, 500): [(1, 9, 1971), (1, 7, 2057), (7, 1, 2057)],
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    @functools.cache
    def start(case):
        reference = CASES[case](tmp_path_factory.mktemp("ovis"))
        return reference, EngineHarness(EngineArgs(reference.folder, dtype="float32"))

    return start


def prompt_of(harness, messages):
    return harness.chat_request("ovis", messages, SamplingParams(max_tokens=len(TOKENS))).prompt


def with_tile(case, folder, side):
    CASES[case](folder)
    config = json.loads((folder / "config.json").read_text())
    tower = config.get("vision_config") or config["visual_tokenizer_config"]["backbone_config"]
    tower["image_size"] = side
    (folder / "config.json").write_text(json.dumps(config))
    for path in folder.glob("*processor_config.json"):
        settings = json.loads(path.read_text())
        settings.get("image_processor", settings)["size"] = {"height": side, "width": side}
        path.write_text(json.dumps(settings))
    return open_family(EngineArgs(folder))


@pytest.mark.parametrize(
    ("column", "case", "side"),
    [(0, "ovis1.6-gemma2", 384), (1, "ovis2", 448), (2, "ovis2-hf", 448)],
)
def test_grids_at_the_published_tile_sizes(tmp_path, column, case, side):
    family = with_tile(case, tmp_path, side)
    for size, expected in EXAMPLES.items():
        rows, columns, tokens = expected[column]
        plan = family.plan(size, 1, {})
        assert (plan.layout, len(plan.tokens)) == ((columns, rows), tokens), size
        cells = rows * columns if rows * columns > 1 else 0
        assert len(family.cut(picture(*size), plan)) == 1 + cells  # with the thumbnail


@pytest.mark.parametrize("case", ["ovis1.6-gemma2", "ovis2", "ovis2-hf"])
def test_grids_of_random_sizes_match_the_reference(start, case):
    reference, _ = start(case)
    family = open_family(EngineArgs(reference.folder))
    for size in np.random.default_rng(0).integers(8, 400, (150, 2)).tolist():
        if case in ORIGINALS:
            rows, columns = best_grid(*size, reference.side)
        else:
            processed = reference.processor.image_processor(picture(*size))
            rows, columns = np.asarray(processed["grids"])[0].tolist()
        assert family.plan(tuple(size), 1, {}).layout == (columns, rows), size


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (
            "ovis1.6-gemma2",
            "<bos><start_of_turn>user\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
            "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            "ovis1.6-llama",
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
            "You are a helpful and honest multimodal assistant.<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\na<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nb<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nc<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "ovis2",
            "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
            "<|im_start|>user\n a\n<|im_end|>\n<|im_start|>assistant\nb <|im_end|>\n"
            "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
    ids=list(ORIGINALS),
)
def test_a_conversation_is_written_as_the_authors_write_it(start, case, expected):
    reference, harness = start(case)
    turns = [("user", " a\n"), ("assistant", "b "), ("user", "c")]
    prompt = prompt_of(harness, [{"role": role, "content": text} for role, text in turns])
    assert reference.tokenizer.decode(prompt.token_ids) == expected


def test_a_system_message_replaces_the_default_and_gemma_refuses_it(start):
    messages = [{"role": "system", "content": "Be brief."}, *conversation("a")]
    for case in "ovis1.6-llama", "ovis2":
        text = prompt_of(start(case)[1], messages).text
        assert "Be brief." in text
        assert "helpful" not in text
    with pytest.raises(InputError, match="no system message"):
        prompt_of(start("ovis1.6-gemma2")[1], messages)


@pytest.mark.parametrize("case", ORIGINALS)
def test_the_end_of_a_turn_stops_though_no_config_names_it(start, case):
    reference, _ = start(case)
    end_of_text, end_of_turn, *_ = FORMATTERS[ORIGINALS[case]].special
    ends = reference.tokenizer.convert_tokens_to_ids([end_of_text, end_of_turn])
    assert open_family(EngineArgs(reference.folder)).stop_ids == set(ends)


@pytest.mark.parametrize(
    ("case", "table"),
    [
        *((case, "vte") for case in ORIGINALS),
        ("ovis2-hf", "visual_embeddings_table"),
        ("ovis2", "preprocessor"),
    ],
)
def test_an_adapter_may_replace_the_visual_words_or_the_positions(start, case, table, tmp_path):
    reference, harness = start(case)
    adapted = make_adapter(
        reference.model,
        tmp_path,
        target_modules=reference.targets["connector"],
        modules_to_save=[table],
    )
    images = [picture(150, 130)]
    expected = reference.logits(adapted, reference.inputs("what?", images), TOKENS)
    prompt = prompt_of(harness, conversation("what?", images))
    ours = harness.engine.score(prompt, TOKENS, harness.engine.adapters.load([tmp_path]))
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("size", [(1000, 1), (1, 1000)])
@pytest.mark.parametrize("case", ORIGINALS)
def test_a_line_of_pixels_keeps_a_short_side_of_one(start, case, size):
    reference, harness = start(case)
    images = [picture(*size)]
    prompt = prompt_of(harness, conversation("what?", images))
    assert {min(tile.pixels.shape[:2]) for tile in prompt.images[0].tiles} == {1}
    expected = reference.logits(reference.model, reference.inputs("what?", images), TOKENS)
    torch.testing.assert_close(harness.engine.score(prompt, TOKENS), expected, rtol=0, atol=2e-4)


def test_ovis2_5_is_refused_by_name(start):
    overrides = {"architectures": ["Ovis2_5"], "model_type": "ovis2_5"}
    with pytest.raises(CheckpointError, match=r"Ovis2_5.*not Ovis2\.5"):
        open_family(EngineArgs(start("ovis2")[0].folder, hf_overrides=overrides))
