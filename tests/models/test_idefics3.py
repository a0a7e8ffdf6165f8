import numpy as np
import pytest
import torch

from engine_harness import EngineHarness
from lorgnette import EngineArgs, SamplingParams
from lorgnette.models.registry import open_family
from oracle import Oracle, conversation
from tiny import picture


@pytest.fixture(scope="module")
def oracle(tiny_vlm):
    return Oracle(tiny_vlm)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([], {}),
        ([(100, 100)], {}),
        ([(1, 1), (500, 3), (61, 200)], {}),
        ([(640, 480)], {"size": {"longest_edge": 191}}),
        ([(77, 77)], {"size": {"longest_edge": 63}}),
        ([(640, 480)], {"do_image_splitting": False}),
    ],
)
def test_ids_pixels_and_logits_match_transformers(tiny_vlm, oracle, sizes, options):
    images = [picture(*size, seed) for seed, size in enumerate(sizes)]
    inputs = oracle.inputs("what is in the picture?", images, **options)
    tokens, logits = oracle.answer(inputs, 12)
    harness = EngineHarness(EngineArgs(tiny_vlm, dtype="float32", mm_processor_kwargs=options))
    params = SamplingParams(temperature=0, max_tokens=12)
    request = harness.chat_request("a", conversation("what is in the picture?", images), params)
    assert request.prompt.token_ids == inputs["input_ids"][0].tolist()
    if images:
        pixels = np.stack([tile.pixels for image in request.prompt.images for tile in image.tiles])
        expected_pixels = ((inputs["pixel_values"][0] + 1) * 127.5).round()
        assert np.array_equal(pixels, expected_pixels.permute(0, 2, 3, 1))
    our_logits = harness.engine.score(request.prompt, tokens)
    torch.testing.assert_close(our_logits, logits, rtol=1e-4, atol=1e-4)
    assert next(harness.engine.run([request])).outputs[0].token_ids == tokens


@pytest.mark.parametrize(
    ("size", "columns", "rows", "placeholders", "span"),
    [
        ((100, 100), 4, 4, 1088, 1127),
        ((640, 480), 4, 3, 832, 862),
        ((800, 200), 4, 1, 320, 332),
        ((1240, 1754), 3, 4, 832, 863),
        ((1275, 1650), 4, 4, 1088, 1127),
        ((1920, 1080), 4, 3, 832, 862),
    ],
)
def test_plans_of_the_real_model(docling, size, columns, rows, placeholders, span):
    plan = open_family(EngineArgs(docling)).plan(size, 1, {})
    assert plan.layout[2:] == (columns, rows)
    assert len(plan.embedded) == placeholders
    assert len(plan.tokens) == span


@pytest.mark.parametrize(
    "options",
    [{"crop": 1}, {"size": 512}, {"size": {"longest_edge": 4097}}, {"do_image_splitting": "no"}],
)
def test_bad_image_options_are_named(tiny_vlm, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        open_family(EngineArgs(tiny_vlm)).plan((10, 10), 1, options)
