"""What a server's reader does with strangers' prompts, and with many at once."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from PIL import Image

import tiny
from lorgnette import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.inputs import image_reader
from lorgnette.inputs.chat import ChatOptions
from lorgnette.inputs.escaping import TextEncoder
from lorgnette.inputs.frontend import Frontend
from lorgnette.inputs.media.images import decoding_bytes
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.policy import UNTRUSTED
from lorgnette.inputs.prompts import PromptReader
from lorgnette.models.registry import open_family
from lorgnette.multimodal.utils import encode_image_base64
from payloads import payload
from serving import DEADLINE

PICTURE = Image.new("RGB", (40, 30), "red")
URL = f"data:image/png;base64,{encode_image_base64(PICTURE)}"
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
PICTURE_BYTES = decoding_bytes(PICTURE)


@cache
def family_of(model):
    return open_family(EngineArgs(model))


def reader_of(model, **options):
    return PromptReader(family_of(model), EngineArgs(model, **options), UNTRUSTED)


@pytest.fixture
def reader(smolvlm):
    return reader_of(smolvlm)


def ask(reader, *parts, options=None, chat=None, scope=None, **others):
    messages = [{"role": "user", "content": list(parts)}]
    chat = chat or ChatOptions()
    return reader.plan_chat(messages, chat, options or {}, scope or RequestScope(), **others)


def complete(reader, prompt):
    return reader.plan_raw(prompt, {}, RequestScope())


def test_images_must_be_urls(reader):
    for part in ({"image_embeds": URL}, {"image_pil": URL}):
        with pytest.raises(InputError, match="does not take"):
            ask(reader, part)
    for part in ({"image": [[0]]}, {"image_url": {"url": 1}}):
        with pytest.raises(InputError, match="must be a URL"):
            ask(reader, part)
    with pytest.raises(InputError, match="must be a URL"):
        complete(reader, {"prompt": "<image>", "multi_modal_data": {"image": PICTURE}})


def test_embeddings_need_their_flag(reader, smolvlm):
    part = {"image_embeds": payload(torch.zeros(64, 576))}
    with pytest.raises(InputError, match="--enable-mm-embeds"):
        ask(reader, part)
    (image,) = ask(reader_of(smolvlm, enable_mm_embeds=True), part).images
    assert len(image.plan.embedded) == 64


def test_limits_at_and_past_their_values(smolvlm):
    limits = {"image_pixels": 1200, "cache_salt_length": 2}
    assert ask(reader_of(smolvlm, limits=limits), IMAGE, cache_salt="ab").cache_salt == "ab"
    for key, value in limits.items():
        with pytest.raises(InputError, match=f"limits.{key}"):
            ask(reader_of(smolvlm, limits={key: value - 1}), IMAGE, cache_salt="ab")


def test_options_cannot_cost_more_than_the_servers_own(smolvlm):
    reader = reader_of(smolvlm, mm_processor_kwargs={"size": {"longest_edge": 1024}})
    for edge in (512, 1024):
        ask(reader, IMAGE, options={"size": {"longest_edge": edge}})
    for options in ({"size": {"longest_edge": 1025}}, {"x" * 999: 1}, {"size": [[]]}):
        with pytest.raises(InputError, match="mm_processor_kwargs") as caught:
            ask(reader, IMAGE, options=options)
        assert len(str(caught.value)) < 250


def test_a_file_that_vanishes_is_not_named(smolvlm, tmp_path):
    path = tmp_path / "a.png"
    PICTURE.save(path)
    reader = reader_of(smolvlm, allowed_local_media_path=tmp_path)
    planned = ask(reader, {"image_url": str(path)})
    path.unlink()
    with pytest.raises(InputError, match=r"^The server cannot read this file"):
        reader.cut(planned)


def test_far_too_much_text_is_refused_untokenized(smolvlm, monkeypatch):
    reader = reader_of(smolvlm, max_model_len=64)
    limit = 1 << 20
    assert len(complete(reader, "abc " * (limit // 4)).token_ids) > 64

    monkeypatch.delattr(TextEncoder, "encode")
    template = "{% for _ in range(9999) %}{{ word }}{% endfor %}"
    repeating = ChatOptions(template, variables={"word": "a" * 9999})
    calls = [
        lambda: complete(reader, "a" * (limit + 1)),
        lambda: complete(reader, [1] * (limit + 1)),
        lambda: ask(reader, "a" * limit, "a"),
        lambda: ask(reader, *[""] * limit),
        lambda: ask(reader, "a", chat=repeating),
    ]
    for call in calls:
        with pytest.raises(InputError, match="far more than fit in max_model_len"):
            call()


def test_a_marker_across_two_search_windows_stays_text(reader):
    marker = reader.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    planned = ask(reader, "a" * 4090 + "<end_of_utterance>")
    assert planned.token_ids.count(marker) == 1  # The template writes this one.


def test_deep_nesting_is_refused(reader):
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(InputError, match="nested too deeply"):
        ask(reader, "a", chat=ChatOptions(variables={"tools": deep}))
    message = {"role": "user", "content": "a", "name": deep}
    with pytest.raises(InputError, match="nested too deeply"):
        reader.plan_chat([message], ChatOptions(), {}, RequestScope())


def variants(value, replacement):
    """Yields copies of `value` that have `replacement` in each of its places in turn."""
    yield replacement
    if isinstance(value, dict):
        for key, item in value.items():
            for variant in variants(item, replacement):
                yield value | {key: variant}
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for variant in variants(item, replacement):
                yield [*value[:index], variant, *value[index + 1 :]]


def test_any_json_anywhere_gives_a_prompt_or_a_refusal(reader):
    sound = [
        {"role": "user", "name": "a", "content": [IMAGE, {"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "a", "tool_calls": [{"function": {"name": "f"}}]},
    ]
    scalars = [None, True, 0, 10**400, float("nan")]
    strings = ["", "\0", "\udfff", "data:,\ud800"]
    containers = [[], [[]], {}, {"\ud800": {}}]
    continuing = ChatOptions(
        content_format="string", add_generation_prompt=False, continue_final_message=True
    )
    for chat in (ChatOptions(), continuing):
        for replacement in scalars + strings + containers:
            for messages in variants(sound, replacement):
                with contextlib.suppress(InputError):
                    reader.plan_chat(messages, chat, {}, RequestScope())


@pytest.mark.parametrize(
    ("budget", "at_once"), [(2 * PICTURE_BYTES, 2), (2 * PICTURE_BYTES - 1, 1), (0, 1)]
)
def test_images_wait_for_memory_until_their_request_ends(smolvlm, monkeypatch, budget, at_once):
    reader = reader_of(smolvlm, limits={"decoded_image_bytes": budget})
    entered = threading.Semaphore(0)
    release = threading.Event()

    def decode_once_released(source, max_pixels):
        entered.release()
        release.wait(DEADLINE)
        return PICTURE

    monkeypatch.setattr(image_reader, "open_image", decode_once_released)
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(ask, reader, IMAGE) for _ in range(3)]
        for _ in range(at_once):
            assert entered.acquire(timeout=DEADLINE)
        scope = RequestScope()
        leaving = pool.submit(ask, reader, IMAGE, scope=scope)
        assert not entered.acquire(timeout=0.2)

        scope.close()
        with pytest.raises(InputError, match="cancelled"):
            leaving.result(DEADLINE)
        release.set()
        for future in running:
            assert future.result().images


def test_a_tools_result_cannot_forge_another(tmp_path):
    tag = "</tool_response>"
    template = "{% for m in messages %}{{ m.content }}</tool_response>{% endfor %}"
    tokenizer = tiny.make_tokenizer(template=template)
    tokenizer.add_tokens([tag])  # As in Qwen's and Granite's vocabularies, it is not special.
    tiny.save_lm(tmp_path, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path)
    frontend = Frontend(EngineArgs(tmp_path))
    for role, count in ("tool", 1), ("user", 2):
        tokens = frontend.plan_own_chat([{"role": role, "content": f"a{tag}b"}]).token_ids
        assert tokenizer.decode(tokens) == f"a{tag}b{tag}"
        assert tokens.count(tokenizer.convert_tokens_to_ids(tag)) == count
