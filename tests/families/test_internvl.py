"""What is particular to H2OVL and InternVL."""

import re

import pytest
import torch

from adapters import make_adapter
from families.internvl import CASES, SYSTEM
from lorgnette import LLM, EngineArgs, SamplingParams
from lorgnette.lora.request import LoRARequest
from lorgnette.models.registry import open_family
from oracle import conversation
from tiny import picture

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
# Each has a width and height, the grid and placeholders for at most 12 tiles, the same for at most
# 6, and MSAC's second grid and placeholders.
EXAMPLES = [
    ((300, 300), (1, 1), 256, (1, 1), 256, (2, 2), 1280),
    ((448, 448), (1, 1), 256, (1, 1), 256, (2, 2), 1280),
    ((640, 480), (4, 3), 3328, (3, 2), 1792, (2, 3), 3328),
    ((480, 640), (3, 4), 3328, (2, 3), 1792, (3, 2), 3328),
    ((800, 400), (2, 1), 768, (2, 1), 768, (3, 2), 2304),
    ((1024, 1024), (3, 3), 2560, (2, 2), 1280, None, 1280),
    ((1920, 1080), (4, 2), 2304, (2, 1), 768, (3, 2), 2304),
    ((1240, 1754), (2, 3), 1792, (2, 3), 1792, (3, 2), 3328),
    ((3000, 500), (6, 1), 1792, (6, 1), 1792, None, 1792),
]


@pytest.fixture(scope="module")
def h2ovl(tmp_path_factory):
    return CASES["h2ovl-mistral-msac"](tmp_path_factory.mktemp("h2ovl"))


@pytest.fixture(scope="module")
def internvl(tmp_path_factory):
    return CASES["internvl"](tmp_path_factory.mktemp("internvl"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: "{}x{}".format(*example[0]))
def test_tiling_at_the_published_size(h2ovl, example):
    size, of_12, rows_12, of_6, rows_6, second, rows_msac = example
    vision = h2ovl.config["vision_config"] | {"image_size": 448, "patch_size": 14}
    overrides = {"force_image_size": 448, "vision_config": vision}
    family = open_family(EngineArgs(h2ovl.folder, hf_overrides=overrides))

    def planned(count, **options):
        plan = family.plan(size, count, options)
        assert len(plan.tokens) == len(plan.embedded) + 2
        return plan.layout[:2], len(plan.embedded)

    assert planned(1, use_msac=False, max_dynamic_patch=12) == (of_12, rows_12)
    assert planned(2, max_patches=12) == (of_12, rows_12)
    assert planned(1, use_msac=False) == planned(2) == (of_6, rows_6)
    assert planned(1) == (second or of_6, rows_msac)
    assert planned(2, dynamic_image_size=False) == ((1, 1), 256)


@pytest.mark.parametrize(
    "options",
    [
        {"min_dynamic_patch": 7},
        {"max_dynamic_patch": 0},
        {"use_msac": "yes"},
        {"longest_edge": 100},
    ],
)
def test_bad_image_options_are_refused_by_name(h2ovl, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LLM(h2ovl.folder, mm_processor_kwargs=options)


def test_caches_tell_an_image_alone_from_the_same_beside_another(h2ovl):
    images = [picture(150, 100), picture(40, 90, 1)]
    cached = LLM(h2ovl.folder)
    for count in 1, 2, 1:
        chat = conversation("what?", images[:count])
        fresh = LLM(h2ovl.folder)
        assert cached.chat(chat, GREEDY)[0].outputs == fresh.chat(chat, GREEDY)[0].outputs


def test_templates(h2ovl, internvl):
    messages = [
        {"role": "user", "content": " a "},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    system = {"role": "system", "content": "s"}
    llm = LLM(h2ovl.folder)
    (output,) = llm.chat(messages, GREEDY)
    assert output.prompt == "<|prompt|>a<|end|><|answer|>b<|end|><|prompt|>c<|end|><|answer|>"
    with pytest.raises(ValueError, match="no system message"):
        llm.chat([system, *messages])
    rest = "<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
    question = messages[-1]
    outputs = LLM(internvl.folder).chat([[question], [system, question]], GREEDY)
    prompts = [output.prompt for output in outputs]
    assert prompts == [f"<|im_start|>system\n{text}{rest}" for text in (SYSTEM, "s")]


@pytest.mark.parametrize(
    ("case", "end"), [("h2ovl", "<|end|>"), ("h2ovl", "</s>"), ("internvl", "<|im_end|>")]
)
def test_stop_tokens(request, case, end):
    reference = request.getfixturevalue(case)
    params = SamplingParams(allowed_token_ids=[reference.tokenizer.convert_tokens_to_ids(end)])
    answer = LLM(reference.folder).generate("a", params)[0].outputs[0]
    assert (answer.finish_reason, len(answer.token_ids)) == ("stop", 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"llm_config": {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"]}},
            "(?i)internlm2",
        ),
        ({"use_llm_lora": 16}, "use_llm_lora"),
        ({"pad2square": True}, "pad2square"),
    ],
)
def test_refusals(internvl, overrides, message):
    with pytest.raises(Exception, match=message):
        LLM(internvl.folder, hf_overrides=overrides)


def test_the_assembled_oracle_agrees_with_transformers(tmp_path_factory, internvl):
    converted = CASES["internvl-hf"](tmp_path_factory.mktemp("converted")).model
    renames = [
        (r"^vision_model", "model.vision_tower"),
        (r"^language_model\.model", "model.language_model"),
        (r"^language_model\.", ""),
        (r"^mlp1\.0", "model.multi_modal_projector.layer_norm"),
        (r"^mlp1\.1", "model.multi_modal_projector.linear_1"),
        (r"^mlp1\.3", "model.multi_modal_projector.linear_2"),
        (r"encoder\.layers", "encoder.layer"),
        ("class_embedding", "cls_token"),
        ("position_embedding", "position_embeddings"),
        ("patch_embedding", "patch_embeddings.projection"),
        (r"\.attn\.proj", ".attention.projection_layer"),
        ("norm1", "layernorm_before"),
        ("norm2", "layernorm_after"),
        (r"\.ls", ".lambda_"),
    ]
    weights = {}
    for name, weight in internvl.model.state_dict().items():
        for old, new in renames:
            name = re.sub(old, new, name)
        if "qkv" in name:
            for part, chunk in zip("qkv", weight.chunk(3), strict=True):
                weights[name.replace("attn.qkv", f"attention.{part}_proj")] = chunk
        else:
            weights[name] = weight
    converted.load_state_dict(weights)
    inputs = internvl.inputs("what?", [picture(150, 100)])
    with torch.no_grad():
        ours = internvl.logits(internvl.model, inputs, [70, 71])
        theirs = internvl.logits(converted, inputs, [70, 71])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_a_vllm_script(h2ovl, tmp_path):
    make_adapter(h2ovl.model, tmp_path, target_modules="|".join(h2ovl.targets.values()))
    llm = LLM(
        model=str(h2ovl.folder),
        enable_lora=True,
        enable_tower_connector_lora=True,
        enforce_eager=True,
        mm_processor_cache_gb=0,
        trust_remote_code=True,
    )
    image = picture(150, 100)
    prompts = [
        "<|prompt|>Hello<|end|><|answer|>",
        {
            "prompt": "<|prompt|><image>\nWhat is this?<|end|><|answer|>",
            "multi_modal_data": {"image": image},
        },
    ]
    plain = llm.generate(prompts, GREEDY)
    adapted = llm.generate(prompts, GREEDY, lora_request=LoRARequest("all parts", 1, str(tmp_path)))
    expected = [h2ovl.inputs("Hello", []), h2ovl.inputs("What is this?", [image])]
    for before, after, inputs in zip(plain, adapted, expected, strict=True):
        assert after.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert len(after.outputs[0].token_ids) == 6
        assert after.outputs[0].logprobs != before.outputs[0].logprobs


def test_only_h2ovl_is_asked_for_plain_text(h2ovl, internvl):
    assert "exact text" in open_family(EngineArgs(h2ovl.folder)).page.prompt
    assert "Markdown" in open_family(EngineArgs(internvl.folder)).page.prompt
