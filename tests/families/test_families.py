"""One suite for every family and layout, on small random checkpoints.

Each module beside this one exports `CASES`, functions that save a checkpoint in a folder and return its `Reference`.
"""

import importlib
import os
import re
import shutil
from pathlib import Path
from typing import Protocol

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from adapters import make_adapter
from fake_cuda import gpus
from forced import assert_near, logprobs, start
from lorgnette import LLM, EngineArgs, LoRARequest, SamplingParams
from lorgnette.cli.main import main
from lorgnette.core.batch import Routing
from lorgnette.core.prompt import PromptImage, Tile
from lorgnette.core.tokens import special_tokens
from oracle import Oracle, conversation
from runtimes import Runtime
from tiny import picture


class Reference(Protocol):
    folder: Path
    model: torch.nn.Module  # in float32, under the names that PEFT would train
    targets: dict[str, str]  # for each of PARTS, a regular expression for PEFT's target_modules

    def inputs(self, text, images):
        """The model's inputs, with "input_ids", for one user message of the images and then the text."""

    def tiles(self, inputs):
        """What the tower sees, as 8-bit pixels."""

    def logits(self, model, inputs, continuation):
        """Row i predicts continuation[i]. `model` is `self.model`, or PEFT's wrap of a copy."""


MODULES = sorted(
    path.stem for path in Path(__file__).parent.glob("*.py") if not path.stem.startswith("test_")
)
CASES = {
    name: save
    for each in MODULES
    for name, save in importlib.import_module(f"families.{each}").CASES.items()
}
PARTS = ("tower", "connector", "language model")
TEXT = "what is in the picture?"
IMAGES = {
    "text": [],
    "one": [picture(150, 100, 1)],
    "another": [picture(150, 100, 2)],
    "several": [picture(230, 40, 3), picture(150, 100, 1), picture(31, 57, 4)],
}
TOKENS = [70, 71, 72, 73]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
NO_CACHES = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
TOLERANCE = 3e-4


@pytest.fixture(scope="module", params=CASES)
def reference(request, tmp_path_factory):
    return CASES[request.param](tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def exact(reference):
    return Runtime(EngineArgs(reference.folder, dtype="float32"))


@pytest.fixture(scope="module")
def native(reference):
    return LLM(reference.folder, enforce_eager=True, **NO_CACHES)


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    """For each part and for all of them, a request and PEFT's own model."""
    targets = reference.targets | {
        "all": "|".join(f"(?:{reference.targets[part]})" for part in PARTS)
    }
    made = {None: (None, reference.model)}
    for number, (part, pattern) in enumerate(targets.items(), 1):
        folder = tmp_path_factory.mktemp("adapter")
        model = make_adapter(reference.model, folder, number, target_modules=pattern)
        made[part] = LoRARequest(part, number, folder), model
    return made


@pytest.fixture(scope="module")
def solo(native, adapters):
    """The answers to (adapter, images), each asked alone and with no cache."""
    asked = [
        (None, "text"),
        (None, "one"),
        (None, "several"),
        ("all", "text"),
        ("all", "several"),
        ("all", "one"),
    ]
    asked += [(part, "one") for part in PARTS]
    found = {case: answers(native, adapters, [case])[case] for case in asked}
    assert len({str(answer) for answer in found.values()}) == len(asked)
    return found


def ask(llm, images, lora=None, text=TEXT):
    return llm.chat(conversation(text, images), GREEDY, use_tqdm=False, lora_request=lora)[0]


def answers(llm, adapters, asked):
    chats = [conversation(TEXT, IMAGES[images]) for _, images in asked]
    outputs = llm.chat(
        chats, GREEDY, use_tqdm=False, lora_request=[adapters[part][0] for part, _ in asked]
    )
    return {case: output.outputs[0].logprobs for case, output in zip(asked, outputs, strict=True)}


def request_for(runtime, images, lora=None):
    return runtime.chat_request("asked", conversation(TEXT, IMAGES[images]), GREEDY, lora)


def ours(runtime, images, lora=None, tokens=TOKENS):
    folders = runtime.chooser.choose(lora, has_images=bool(IMAGES[images]))
    return runtime.engine.score(
        request_for(runtime, images).prompt, tokens, runtime.engine.adapters.load(folders)
    )


@torch.no_grad()
def theirs(reference, images, model=None, tokens=TOKENS):
    return reference.logits(
        reference.model if model is None else model, reference.inputs(TEXT, IMAGES[images]), tokens
    )


@pytest.mark.parametrize("images", ["text", "one", "several"])
def test_token_ids_and_pixels(reference, exact, images):
    prompt, inputs = request_for(exact, images).prompt, reference.inputs(TEXT, IMAGES[images])
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    tiles = [tile.pixels for image in prompt.images for tile in image.tiles]
    for tile, expected in zip(
        tiles, reference.tiles(inputs) if IMAGES[images] else [], strict=True
    ):
        np.testing.assert_array_equal(tile, expected, strict=True)


@pytest.mark.parametrize("images", ["text", "one", "several"])
def test_float32_logits_and_greedy_tokens(reference, exact, images):
    (output,) = exact.engine.run([request_for(exact, images)])
    tokens = output.outputs[0].token_ids
    expected = theirs(reference, images, tokens=tokens)
    torch.testing.assert_close(ours(exact, images, tokens=tokens), expected, rtol=0, atol=TOLERANCE)
    assert tokens == expected.argmax(1).tolist()


def test_the_image_changes_the_logits(exact):
    assert (ours(exact, "one") - ours(exact, "another")).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("part", [*PARTS, "all"])
def test_adapters_match_peft(reference, exact, adapters, part):
    lora, model = adapters[part]
    images = "several" if part == "all" else "one"
    expected = theirs(reference, images, model)
    assert (expected - ours(exact, images)).abs().max() > 20 * TOLERANCE, (
        "too small a change to prove anything"
    )
    torch.testing.assert_close(ours(exact, images, lora), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("part", [None, "all"])
def test_the_native_path_is_close_to_float32(exact, native, adapters, part):
    expected, found = (
        ours(runtime, "several", adapters[part][0]) for runtime in (exact, Runtime.of(native))
    )
    assert (found - expected).norm() / expected.norm() < 0.05


def test_a_mixed_batch_equals_the_solo_runs(reference, adapters, solo):
    assert answers(LLM(reference.folder), adapters, list(solo)) == solo


def mixed_batch(adapters):
    asked = [
        ("all", "several"),
        (None, "one"),
        ("language model", "one"),
        ("tower", "one"),
        (None, "text"),
    ]
    return [(adapters[part][0], IMAGES[images]) for part, images in asked]


@pytest.mark.slow_but_for("ovis1.6-gemma2", "granite-4.1")
@pytest.mark.parametrize("dtype", ["float32", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_processes_match_one(reference, adapters, kind, dtype):
    options = {"dtype": dtype, "max_num_batched_tokens": 37}  # which cuts images
    one, two = (start(reference.folder, **options, **{kind: size}) for size in (1, 2))
    family = two._frontend.family
    assert {2 * (layer + 0.5) > family.decoder.layers for layer in family.deepstack_layers} in (
        set(),
        {False, True},
    )
    # Each shard of a layer is quantized by itself.
    tolerance = 0.06 if (kind, dtype) == ("tensor_parallel_size", "auto") else 1e-4
    assert_near(*(logprobs(llm, mixed_batch(adapters)) for llm in (two, one)), tolerance)


@pytest.mark.slow_without_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.06)])
def test_cuda_matches_the_reference(reference, adapters, dtype, tolerance):
    """The same graph serves before and after an image, whose features it must neither miss nor keep."""
    pair = adapters["all"][0], None
    batches = [[(lora, images) for lora in pair] for images in ([], [picture(70, 30, 1)], [])]
    exact = start(reference.folder, dtype="float32", enforce_eager=True, **NO_CACHES)
    expected = [logprobs(exact, batch) for batch in batches]
    with gpus():
        llm = start(reference.folder, dtype=dtype, device="cuda", **NO_CACHES)
        for batch, each in zip(batches, expected, strict=True):
            assert_near(logprobs(llm, batch), each, tolerance)


def test_a_step_that_is_small_enough_to_replay_still_takes_its_features(reference, native):
    params, chat = (
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        conversation(TEXT, IMAGES["one"]),
    )
    replaying = LLM(reference.folder, max_num_batched_tokens=16)
    found, expected = (
        llm.chat(chat, params, use_tqdm=False)[0].prompt_logprobs for llm in (replaying, native)
    )
    assert found == expected


def test_tiles_encoded_together_equal_those_encoded_alone(exact, adapters):
    tiles = [
        tile
        for image in request_for(exact, "several").prompt.images
        for tile in image.tiles
        for _ in range(2)
    ]
    routing = Routing(
        (exact.engine.adapters.load(exact.chooser.choose(adapters["all"][0], has_images=True)),)
    )

    def encode(some):
        steps = exact.engine.model.vision.encode(some, routing)
        with pytest.raises(StopIteration) as end:
            while True:
                next(steps)
        return list(end.value.value)

    torch.testing.assert_close(
        encode(tiles), [encode([tile])[0] for tile in tiles], rtol=1e-4, atol=1e-4
    )


def test_a_prefill_cut_inside_an_image(reference, exact, adapters, solo):
    (image,) = request_for(exact, "one").prompt.images
    cut = image.offset + image.plan.embedded[len(image.plan.embedded) // 2]
    assert image.offset + image.plan.embedded[0] < cut < image.end
    llm = LLM(reference.folder, max_num_batched_tokens=cut, max_num_seqs=2, **NO_CACHES)
    for asked in [(None, "one")], [("all", "several"), ("tower", "one")]:
        assert answers(llm, adapters, asked) == {case: solo[case] for case in asked}


def test_a_prefix_cache_hit(reference, adapters, solo):
    llm = LLM(reference.folder)
    for part in None, "all":
        first, second = (ask(llm, IMAGES["several"], adapters[part][0]) for _ in range(2))
        assert first.num_cached_tokens == 0
        assert second.num_cached_tokens >= len(second.prompt_token_ids) - 16
        assert first.outputs[0].logprobs == second.outputs[0].logprobs == solo[part, "several"]


def test_text_right_after_an_image(reference, adapters, solo):
    llm = LLM(reference.folder)
    for case in (None, "one"), (None, "text"), ("all", "several"), ("all", "text"):
        assert answers(llm, adapters, [case])[case] == solo[case]


def test_placeholders_equal_encoded_rows_at_any_size(native):
    family, blank = native._frontend.family, picture(1, 1).convert("L")
    sides = st.integers(1, 100) | st.integers(1, 10_000)

    # Every size is planned, and the first of each layout is encoded.
    rows = {}

    @settings(max_examples=15, deadline=None, database=None, derandomize=True)
    @given(sides, sides, st.integers(1, 2))
    @example(1, 1, 1)
    @example(1, 10_000, 1)
    @example(10_000, 1, 2)
    @example(10_000, 10_000, 1)
    def check(width, height, count):
        plan = family.plan((width, height), count, {})
        assert list(plan.embedded) == sorted(set(plan.embedded)) and plan.embedded[-1] < len(
            plan.tokens
        )
        if width * height <= 4_000_000 and plan.layout not in rows:
            rows[plan.layout] = native.encode_images([blank.resize((width, height))] * count)[
                0
            ].tensor.shape
        elif plan.layout not in rows:
            rows[plan.layout] = encode_as(
                Runtime.of(native), blank.resize((500, 500)).convert("RGB"), plan
            ).shape
        assert rows[plan.layout] == (len(plan.embedded), family.feature_width)

    check()


def encode_as(runtime, image, plan):
    """A small image stands in for the huge one that `plan` was made for."""
    tiles = tuple(map(Tile.of, runtime.family.cut(image, plan)))
    return runtime.engine.encode(PromptImage(0, plan, tiles), runtime.engine.adapters.load([]))


@pytest.mark.parametrize(
    ("part", "images"), [(None, "one"), ("all", "several"), ("language model", "one")]
)
def test_embeddings_stand_for_their_images(native, adapters, solo, part, images):
    lora = adapters[part][0]
    embeddings = native.encode_images(IMAGES[images], lora_request=lora if part == "all" else None)
    assert ask(native, embeddings, lora).outputs[0].logprobs == solo[part, images]


def test_embeddings_are_refused_with_weights_that_they_did_not_pass_through(native, adapters):
    (plain,) = native.encode_images(IMAGES["one"])
    (adapted,) = native.encode_images(IMAGES["one"], lora_request=adapters["tower"][0])
    for embeddings, part in (
        (plain, "tower"),
        (plain, "connector"),
        (adapted, None),
        (adapted.tensor, "tower"),
    ):
        with pytest.raises(ValueError, match="did not pass through"):
            ask(native, [embeddings], adapters[part][0])


def test_a_bare_tensor_is_embeddings_if_its_width_fits(reference):
    llm = LLM(reference.folder, use_shipped_lora=False, **NO_CACHES)
    rows = llm.encode_images(IMAGES["one"])[0].tensor
    assert ask(llm, [rows]).outputs == ask(llm, IMAGES["one"]).outputs
    with pytest.raises(ValueError, match=rf"must have shape \({len(rows)}, {rows.shape[1]}\)"):
        ask(llm, [rows[:, :-1]])


@pytest.mark.parametrize("images", ["text", "one"])
def test_special_tokens_typed_in_a_message_stay_text(exact, images):
    family = exact.family
    special = special_tokens(family.checkpoint.tokenizer)
    typed = [
        text for text in [*special.values(), family.placeholder] if text not in family.task_tags
    ]

    def controls(text):
        ids = exact.chat_request(
            "typed", conversation(text, IMAGES[images]), GREEDY
        ).prompt.token_ids
        return ids, [token for token in ids if token in special]

    expected = controls("a")[1]
    for text in typed:  # twice, since one placeholder for one image marks its place
        ids, found = controls(f"a{text}b{text}c")
        assert found == expected
        assert f"a{text}b{text}c" in exact.frontend.reader.tokenizer.decode(ids)


def test_limit_mm_per_prompt(reference):
    llm = LLM(reference.folder, limit_mm_per_prompt={"image": 1})
    with pytest.raises(ValueError, match="3 images, but limit_mm_per_prompt allows 1"):
        ask(llm, IMAGES["several"])
    assert ask(llm, IMAGES["one"]).finished


def test_convert(reference, pytestconfig, capfdbinary):
    main(
        [
            "convert",
            str(pytestconfig.rootpath / "examples/page.pdf"),
            "--model",
            str(reference.folder),
        ]
    )
    out, err = capfdbinary.readouterr()
    # Random weights write nonsense and may never end it, but no other fault is allowed.
    faults = re.findall(rb"page 1: (.*)", err.partition(b"Failed or doubtful")[2])
    assert out and b" of 1 page" in err, err
    assert all(
        re.search(rb"cut off|repeated itself|PDF's own text|unsure|wrote nothing", fault)
        for fault in faults
    ), err


def test_inspect_lists_the_modules_that_peft_sees(reference, capsys):
    assert main(["inspect", str(reference.folder)]) == 0
    sections = [section.splitlines() for section in capsys.readouterr().out.split("\n\n")[1:]]
    listed = {title.lower(): {line.split()[0] for line in lines} for title, *lines in sections}
    modules = [name for name, _ in reference.model.named_modules()]
    for part in PARTS:
        patterns = [re.escape(name).replace(r"\.N\.", r"\.\d+\.") for name in listed[part]]
        assert [
            each for each in patterns if not any(re.fullmatch(each, name) for name in modules)
        ] == []
        targeted = [name for name in modules if re.fullmatch(reference.targets[part], name)]
        assert any(re.fullmatch(each, name) for each in patterns for name in targeted)


def test_dummy_weights_need_no_weight_files(reference, tmp_path):
    shutil.copytree(
        reference.folder,
        tmp_path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("model*.safetensors*"),
    )
    answer = ask(LLM(tmp_path, load_format="dummy"), IMAGES["one"]).outputs[0]
    assert answer.finish_reason == "length" and np.isfinite(answer.cumulative_logprob)


@pytest.mark.skipif(
    "LORGNETTE_CHECKPOINT" not in os.environ, reason="LORGNETTE_CHECKPOINT names no checkpoint"
)
def test_a_real_checkpoint_against_transformers():
    """For a hub id or a folder in a layout that transformers has a class for."""
    model, images = os.environ["LORGNETTE_CHECKPOINT"], [picture(640, 480)]
    oracle = Oracle(model)
    inputs = oracle.inputs(TEXT, images)
    tokens, logits = oracle.answer(inputs, 16)
    del oracle
    for dtype, limit in ("float32", 1e-4), ("auto", 0.02):
        runtime = Runtime(EngineArgs(model, dtype=dtype, use_shipped_lora=False))
        prompt = runtime.chat_request("real", conversation(TEXT, images), GREEDY).prompt
        assert prompt.token_ids == inputs["input_ids"][0].tolist()
        found = runtime.engine.score(prompt, tokens)
        del runtime
        assert (logits.softmax(1) * (logits.log_softmax(1) - found.log_softmax(1))).sum(
            1
        ).mean() < limit
        assert dtype == "auto" or found.argmax(1).tolist() == tokens
