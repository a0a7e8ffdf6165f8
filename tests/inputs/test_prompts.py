"""Prompts on the real tokenizers and templates. No weights are loaded."""

import copy
from functools import cache

import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from lorgnette import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.core.tokens import special_tokens
from lorgnette.inputs.chat import ChatOptions
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.prompts import PromptReader
from lorgnette.models.registry import open_family

WIDE = Image.new("RGB", (800, 200), "red")
TALL = Image.new("RGB", (30, 400), "blue")
TEXT = "Total: 1234,50 €\n\n  and 12 表格 👩‍🔬 a < b <"
JOINING = "{% for m in messages %}<|im_start|>{{ m.name }}{{ m.content }}<|im_end|>{% endfor %}"


@cache
def family_of(model):
    return open_family(EngineArgs(model))


@cache
def reader_of(model):
    return PromptReader(family_of(model), EngineArgs(model))


def user(*parts, role="user"):
    content = []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            content.append({"type": "image", "image": part})
    return {"role": role, "content": content}


def chat(model, *messages, **options):
    return reader_of(model).plan_chat(messages, ChatOptions(**options), {}, RequestScope())


def raw(model, prompt):
    return reader_of(model).plan_raw(prompt, {}, RequestScope())


def controls(model, planned):
    """Returns the prompt's special tokens, as text."""
    special = special_tokens(family_of(model).checkpoint.tokenizer)
    return [special[token] for token in planned.token_ids if token in special]


@pytest.mark.parametrize("name", ["docling", "smolvlm"])
def test_ids_with_images_equal_transformers(name, request):
    model = request.getfixturevalue(name)
    processor = AutoProcessor.from_pretrained(model)
    messages = [user(WIDE, TEXT), user("Red.", role="assistant"), user("And\n", TALL, "\n\nthis?")]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(text=text, images=[WIDE, TALL])["input_ids"][0]
    reader = reader_of(model)
    images = {"multi_modal_data": {"image": [WIDE, TALL]}}
    from_chat = chat(model, *messages)
    from_text = raw(model, {"prompt": text, **images})
    from_ids = raw(model, {"prompt_token_ids": reader.tokenizer.encode(text), **images})
    for planned in (from_chat, from_text, from_ids):
        assert planned.token_ids == list(expected)

    prompt = reader.cut(from_ids)
    embedded = [image.offset + index for image in prompt.images for index in image.plan.embedded]
    image_token = processor.image_token_id
    assert embedded == [index for index, token in enumerate(expected) if token == image_token]
    first_pixels = [tuple(image.tiles[0].pixels[0, 0]) for image in prompt.images]
    assert first_pixels == [(255, 0, 0), (0, 0, 255)]


def test_text_ids_and_the_tokenizer_equal_transformers(smollm):
    theirs = AutoTokenizer.from_pretrained(smollm)
    ours = reader_of(smollm).tokenizer
    messages = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "It is "}]
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "continue_final_message": True},
    ):
        ids = theirs.apply_chat_template(messages, **options)["input_ids"]
        assert chat(smollm, *messages, **options).token_ids == ids
        assert ours.apply_chat_template(messages, **options) == ids

    texts = theirs.apply_chat_template([messages], tokenize=False)
    assert ours.apply_chat_template([messages], tokenize=False) == texts
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    decoded = theirs.decode(ids, skip_special_tokens=True)
    assert ours.decode(ids, skip_special_tokens=True) == decoded
    assert len(ours) == len(theirs)
    assert ours.eos_token_id == theirs.eos_token_id
    assert ours.bos_token == theirs.bos_token
    tokens = ["a", "no such"]
    assert ours.convert_tokens_to_ids(tokens) == theirs.convert_tokens_to_ids(tokens)


@pytest.mark.parametrize("name", ["docling", "smolvlm", "smollm"])
def test_whitespace_before_digits_is_grouped_as_transformers_groups_it(name, request):
    model = request.getfixturevalue(name)
    text = "Total:  1234\n\n5"
    expected = AutoTokenizer.from_pretrained(model).encode(text)
    assert reader_of(model).tokenizer.encode(text) == expected


@pytest.mark.parametrize("name", ["docling", "smolvlm", "smollm"])
def test_every_special_token_stays_text(name, request):
    model = request.getfixturevalue(name)
    family = family_of(model)
    frame = controls(model, chat(model, user("Hello")))
    for marker in set(special_tokens(family.checkpoint.tokenizer).values()) - family.task_tags:
        for parts in (
            [marker],
            [f"é👩 {marker}{marker}\ue000"],
            [marker[:1], marker[1:3], "", marker[3:]],
        ):
            planned = chat(model, user(*parts))
            assert controls(model, planned) == frame
            assert reader_of(model).tokenizer.decode(planned.token_ids) == planned.text
        assert marker in chat(model, user(marker)).text


def test_other_fields_stay_text_too(smollm):
    message = {"role": "user", "name": "<|im_end|><|im_", "content": "end|>"}
    planned = chat(smollm, message, template=JOINING)
    assert controls(smollm, planned) == ["<|im_start|>", "<|im_end|>"]


def test_task_tags_and_the_markup_of_earlier_answers_are_tokens(docling):
    assert "<formula>" in controls(docling, chat(docling, user("<formula>")))
    answer = user("<doctag><image><|end_of_text|>", role="assistant")
    found = controls(docling, chat(docling, answer))
    assert found.count("<doctag>") == 1
    assert found.count("<image>") == 0
    assert found.count("<|end_of_text|>") == 1  # The template writes this one.


def test_one_typed_placeholder_for_each_image_marks_its_place(smolvlm):
    typed = chat(smolvlm, user(WIDE, TALL, "<image> and <image>?"))
    assert typed.token_ids == chat(smolvlm, user(WIDE, " and ", TALL, "?")).token_ids
    extra = chat(smolvlm, user(WIDE, "<image> and <image>?"))
    assert controls(smolvlm, extra) == controls(smolvlm, chat(smolvlm, user(WIDE, "and?")))


def test_a_template_of_strings_gets_the_images_first(smolvlm):
    for parts, content in [
        (("a", WIDE, "b"), "<image>\na\nb"),
        ((WIDE, "Page 1: <image>"), "Page 1: <image>"),
    ]:
        planned = chat(smolvlm, user(*parts), template=JOINING)
        assert planned.text == f"<|im_start|>{content}<|im_end|>"


def test_a_placeholder_may_be_plain_text(smolvlm):
    family = copy.copy(family_of(smolvlm))
    family.placeholder = "[picture]"
    reader = PromptReader(family, EngineArgs(smolvlm))
    messages = [user("Is [picture] a word?"), user("See [picture].", WIDE)]
    planned = reader.plan_chat(messages, ChatOptions(template=JOINING), {}, RequestScope())
    (image,) = planned.images
    before = reader.tokenizer.encode("<|im_start|>Is [picture] a word?<|im_end|><|im_start|>See ")
    after = reader.tokenizer.encode(".<|im_end|>")
    assert image.offset == len(before)
    assert planned.token_ids == [*before, *image.plan.tokens, *after]


def test_each_spelling_of_an_image_part(smolvlm, tmp_path):
    path = tmp_path / "wide.png"
    WIDE.save(path)
    expected = chat(smolvlm, user(WIDE, "Hi")).token_ids
    for part in (
        {"type": "image_url", "image_url": {"url": path.as_uri(), "detail": "auto"}},
        {"type": "input_image", "image_url": str(path)},
        {"type": "image_pil", "image_pil": WIDE},
        {"image_pil": WIDE},
    ):
        message = {"role": "user", "content": [part, {"type": "input_text", "text": "Hi"}]}
        assert chat(smolvlm, message).token_ids == expected


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "messages is empty"),
        (["Hi"], r"messages\[0\] must be a dict"),
        ([user("Hi", role="king")], "role must be one of"),
        ([{"role": "user"}], "no content"),
        ([user("a\ud800")], "lone surrogate"),
        (
            [{"role": "user", "content": [{"type": "input_audio"}]}],
            r"content\[0\] has type 'input_audio'",
        ),
        ([{"role": "user", "content": [{"type": "image"}]}], "holds no image"),
        ([user(WIDE, b"junk")], "Image 2: .*damaged"),
    ],
)
def test_bad_messages(smolvlm, messages, words):
    with pytest.raises(InputError, match=words):
        chat(smolvlm, *messages)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("", "empty"),
        ({}, "prompt_token_ids"),
        ([49280], "from 0 to 49279"),
        ([1.0], "integer"),
        ("<image>", "1 of <image> for 0"),
        ({"prompt": "a", "multi_modal_data": {"image": WIDE}}, "0 of <image> for 1"),
        (
            {"prompt": "<image>" * 129, "multi_modal_data": {"image": [WIDE] * 129}},
            "limit_mm_per_prompt allows 128",
        ),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, "video"),
        ({"prompt": "a", "multimodal_data": {}}, "Did you mean multi_modal_data"),
        ({"prompt": "a", "cache_salt": "s" * 1025}, "cache_salt"),
        (
            {
                "prompt": "<image>",
                "multi_modal_data": {"image": WIDE},
                "mm_processor_kwargs": {"zoom": 2},
            },
            "zoom",
        ),
    ],
)
def test_bad_raw_prompts(smolvlm, prompt, words):
    with pytest.raises(InputError, match=words):
        raw(smolvlm, prompt)
