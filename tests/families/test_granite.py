import copy
import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch

from adapters import make_adapter, read_tensors
from engine_harness import EngineHarness
from families import granite
from lorgnette import EngineArgs, SamplingParams
from lorgnette.core.errors import CheckpointError, InputError
from lorgnette.lora.request import LoRARequest
from lorgnette.models.registry import open_family
from oracle import conversation
from tiny import picture

IMAGES = [picture(70, 50)]
TOKENS = [70, 71, 72, 73]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return granite.save(tmp_path_factory.mktemp("granite"), hybrid=True)


@pytest.fixture(scope="module")
def harness(base):
    return start(base)


@pytest.fixture(scope="module")
def shipped(base, tmp_path_factory):
    """The checkpoint with a decoder adapter of the published rank beside its weights."""
    folder = shutil.copytree(base.folder, tmp_path_factory.mktemp("shipped") / "model")
    model = make_adapter(
        base.model, folder, target_modules=base.targets["language model"], r=256, lora_alpha=256
    )
    return replace(base, folder=folder, model=model)


@pytest.fixture(scope="module")
def published(base, tmp_path_factory):
    folder = shutil.copytree(base.folder, tmp_path_factory.mktemp("published") / "model")
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["image_processor"]["size"] = {"height": 384, "width": 384}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    shape = {
        "vision_config": {"image_size": 384, "patch_size": 16},
        "downsample_rate": "4/8",
        "image_grid_pinpoints": granite.pinpoints(384, 10),
    }
    return open_family(EngineArgs(folder, hf_overrides=shape))


def start(reference, **options):
    return EngineHarness(EngineArgs(reference.folder, dtype="float32", **options))


def prompt_for(harness, text, images):
    params = SamplingParams(max_tokens=len(TOKENS))
    return harness.chat_request("0", conversation(text, images), params).prompt


def check(harness, reference, model, images=IMAGES, adapter=None):
    """Asserts that a request with that adapter gets `model`'s logits, and returns ours."""
    prompt = prompt_for(harness, "read it", images)
    lora = None if adapter is None else LoRARequest("own", 1, str(adapter))
    folders = harness.adapter_chooser.choose(lora, has_images=bool(images))
    ours = harness.engine.score(prompt, TOKENS, harness.engine.adapters.load(folders))
    theirs = reference.logits(model, reference.inputs("read it", images), TOKENS)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)
    return ours


def differ(first, second):
    return (first - second).abs().max() > 0.02


@pytest.mark.parametrize(
    ("size", "rows", "columns", "placeholders"),
    [
        ((100, 100), 1, 1, 300),
        ((640, 480), 2, 2, 594),
        ((800, 200), 1, 3, 514),
        ((1000, 1000), 3, 3, 1476),
        ((1240, 1754), 3, 3, 1116),
        ((1275, 1650), 3, 3, 1188),
        ((1920, 1080), 2, 4, 1176),
        ((4000, 100), 1, 10, 628),
        ((4000, 10), 1, 10, 144),
        ((384, 3840), 10, 1, 1704),
    ],
)
def test_worked_examples(published, size, rows, columns, placeholders):
    plan = published.plan(size, 1, {})
    assert plan.layout[:2] == (columns, rows)
    assert len(plan.tokens) == len(plan.embedded) == placeholders
    tiles = published.cut(picture(*size), plan)
    assert [tile.shape for tile in tiles] == [(384, 384, 3)] * (1 + rows * columns)


def test_an_image_so_thin_that_its_whole_grid_is_trimmed(base, harness):
    assert len(harness.family.plan((900, 2), 1, {}).tokens) == 16
    check(harness, base, base.model, [picture(900, 2)])


def test_max_tiles_limits_the_grid(published):
    assert published.plan((1000, 1000), 1, {"max_tiles": 4}).layout[:2] == (2, 2)
    with pytest.raises(InputError, match="max_tiles"):
        published.plan((1000, 1000), 1, {"max_tiles": 0})


@pytest.mark.parametrize("tag", granite.TAGS)
def test_task_tags_reach_the_template(base, harness, tag):
    prompt = prompt_for(harness, tag, IMAGES)
    assert f"<image>\nDo {tag[1:-1]}.<|end_of_text|>" in prompt.text
    assert prompt.token_ids == base.inputs(tag, IMAGES)["input_ids"][0].tolist()


def test_a_plain_string_is_handed_over_as_parts(base, harness):
    assert " " * 8 + "hello" in base.processor.apply_chat_template(conversation("hello"))
    assert "<|end_of_role|>hello<|end_of_text|>" in prompt_for(harness, "hello", ()).text


def test_the_shipped_adapter_applies_to_images_only(base, shipped, harness):
    both = start(shipped)
    assert differ(check(both, base, shipped.model), check(harness, base, base.model))
    text = check(both, base, base.model, images=())
    assert torch.equal(text, check(harness, base, base.model, images=()))  # so nothing was merged
    assert differ(text, base.logits(shipped.model, base.inputs("read it"), TOKENS))


@pytest.mark.parametrize("through_link", [False, True])
def test_naming_the_shipped_adapter_does_not_apply_it_twice(base, shipped, tmp_path, through_link):
    (tmp_path / "link").symlink_to(shipped.folder)
    name = tmp_path / "link" if through_link else shipped.folder
    harness = start(shipped, default_mm_loras={"image": str(name)})
    check(harness, base, shipped.model)
    check(harness, base, shipped.model, adapter=name)
    check(harness, base, base.model, images=())


def test_an_own_adapter_lies_on_top_of_the_shipped_one(base, shipped, tmp_path):
    merged = copy.deepcopy(shipped.model).merge_and_unload()
    model = make_adapter(merged, tmp_path, seed=1, target_modules="|".join(base.targets.values()))
    harness = start(shipped)
    stacked = check(harness, base, model, adapter=tmp_path)
    assert differ(stacked, check(harness, base, shipped.model))
    check(harness, base, model, images=(), adapter=tmp_path)
    check(start(shipped, default_mm_loras={"image": str(tmp_path)}), base, model)


def test_the_shipped_adapter_can_be_turned_off(base, shipped, tmp_path):
    harness = start(shipped, use_shipped_lora=False)
    check(harness, base, base.model)
    model = make_adapter(base.model, tmp_path, target_modules=["q_proj"])
    check(harness, base, model, adapter=tmp_path)
    check(harness, base, shipped.model, adapter=shipped.folder)


def test_all_linear_entries_for_the_unused_head_are_reported(base, harness, tmp_path, caplog):
    model = make_adapter(base.model, tmp_path, target_modules="all-linear")
    assert any("vision_tower.head." in key for key in read_tensors(tmp_path))
    with caplog.at_level(logging.INFO, "lorgnette"):
        check(harness, base, model, adapter=tmp_path)
    assert "never run, such as model.vision_tower.head." in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text_config": {"layer_types": ["attention"] * 8 + ["mamba"]}}, "mamba"),
        ({"text_config": {"num_local_experts": 4}}, "experts"),
        ({"checkerboard_llm_layers": [0, 5, 6, 7]}, "distinct decoder layers"),
        ({"checkerboard_stride": 3}, "spatial_stride"),
        ({"downsample_rate": "1/4"}, "downsample_rate"),
        ({"downsample_rate": "half"}, "downsample_rate"),
        ({"downsample_rate": "0/0"}, "downsample_rate"),
        ({"image_token_index": None}, "image_token_index"),
        ({"image_grid_pinpoints": None}, "image_grid_pinpoints"),
    ],
)
def test_other_architectures_are_refused(base, change, message):
    with pytest.raises(CheckpointError, match=message):
        open_family(EngineArgs(base.folder, hf_overrides=change))
