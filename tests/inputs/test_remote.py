"""What a server's reader does with strangers' prompts, and with many at once."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from PIL import Image

from lorgnette import EngineArgs
from lorgnette.core.errors import InputError
from lorgnette.inputs import prompts
from lorgnette.inputs.chat import ChatOptions
from lorgnette.inputs.media.images import decoding_bytes
from lorgnette.inputs.media.scope import RequestScope
from lorgnette.inputs.prompts import PromptReader
from lorgnette.models.registry import open_family
from lorgnette.multimodal.utils import encode_image_base64

PICTURE = Image.new("RGB", (40, 30), "red")
URL = f"data:image/png;base64,{encode_image_base64(PICTURE)}"
IMAGE = {"type": "image_url", "image_url": {"url": URL}}


@cache
def family_of(model):
    return open_family(EngineArgs(model))


def reader_of(model, **options):
    return PromptReader(family_of(model), EngineArgs(model, **options), remote=True)


@pytest.fixture
def reader(smolvlm):
    return reader_of(smolvlm)


def ask(reader, *parts, options=None, chat=None, scope=None, **others):
    messages = [{"role": "user", "content": list(parts)}]
    return reader.chat(
        messages, chat or ChatOptions(), options or {}, scope or RequestScope(), **others
    )


def test_images_must_be_urls(reader):
    for part in (
        {"image_embeds": URL},
        {"image_pil": URL},
        {"image": [[0]]},
        {"image_url": {"url": 1}},
    ):
        with pytest.raises(InputError, match=r"does not take|must be a URL"):
            ask(reader, part)
    with pytest.raises(InputError, match="must be a URL"):
        reader.raw(
            {"prompt": "<image>", "multi_modal_data": {"image": PICTURE}}, {}, RequestScope()
        )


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
    PICTURE.save(path := tmp_path / "a.png")
    reader = reader_of(smolvlm, allowed_local_media_path=tmp_path)
    planned = ask(reader, {"image_url": str(path)})
    path.unlink()
    with pytest.raises(InputError, match=r"^The server cannot read this file"):
        reader.cut(planned)


def test_far_too_much_text_is_refused_untokenized(smolvlm, monkeypatch):
    reader, most = reader_of(smolvlm, max_model_len=64), 1 << 20
    assert len(reader.raw("abc " * (most // 4), {}, RequestScope()).token_ids) > 64
    monkeypatch.setattr(reader, "_encoder", None)
    repeating = ChatOptions(
        "{% for _ in range(9999) %}{{ word }}{% endfor %}", variables={"word": "a" * 9999}
    )
    for call in (
        lambda: reader.raw("a" * (most + 1), {}, RequestScope()),
        lambda: reader.raw([1] * (most + 1), {}, RequestScope()),
        lambda: ask(reader, "a" * most, "a"),
        lambda: ask(reader, *[""] * most),
        lambda: ask(reader, "a", chat=repeating),
    ):
        with pytest.raises(InputError, match="far more than fit in max_model_len"):
            call()


def test_a_marker_across_two_search_windows_stays_text(reader):
    marker = reader.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    assert ask(reader, "a" * 4090 + "<end_of_utterance>").token_ids.count(marker) == 1


def test_deep_nesting_is_refused(reader):
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(InputError, match="nested too deeply"):
        ask(reader, "a", chat=ChatOptions(variables={"tools": deep}))
    with pytest.raises(InputError, match="nested too deeply"):
        reader.chat(
            [{"role": "user", "content": "a", "name": deep}], ChatOptions(), {}, RequestScope()
        )


def replaced(value, new):
    """Copies of `value` with `new` in each place in turn."""
    yield new
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in replaced(value[key], new))
    elif isinstance(value, list):
        yield from (
            [*value[:i], each, *value[i + 1 :]]
            for i, old in enumerate(value)
            for each in replaced(old, new)
        )


def test_any_json_anywhere_gives_a_prompt_or_a_refusal(reader):
    sound = [
        {"role": "user", "name": "a", "content": [IMAGE, {"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "a", "tool_calls": [{"function": {"name": "f"}}]},
    ]
    values = (
        None,
        True,
        0,
        10**400,
        float("nan"),
        "",
        "\0",
        "\udfff",
        "data:,\ud800",
        [],
        [[]],
        {},
        {"\ud800": {}},
    )
    for chat in (ChatOptions(), ChatOptions(None, "string", False, True)):
        for messages in (each for value in values for each in replaced(sound, value)):
            with contextlib.suppress(InputError):
                reader.chat(messages, chat, {}, RequestScope())


@pytest.mark.parametrize(("spare", "at_once"), [(0, 2), (-1, 1), (-2 * decoding_bytes(PICTURE), 1)])
def test_images_wait_for_memory_until_their_request_ends(smolvlm, monkeypatch, spare, at_once):
    reader = reader_of(smolvlm, limits={"decoded_image_bytes": 2 * decoding_bytes(PICTURE) + spare})
    entered, release = threading.Semaphore(0), threading.Event()

    def decode(*_, **__):
        entered.release()
        release.wait(10)
        return PICTURE

    monkeypatch.setattr(prompts, "open_image", decode)
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(ask, reader, IMAGE) for _ in range(3)]
        assert all(entered.acquire(timeout=5) for _ in range(at_once))
        leaving = pool.submit(ask, reader, IMAGE, scope=(scope := RequestScope()))
        assert not entered.acquire(timeout=0.2)
        scope.close()
        with pytest.raises(InputError, match="cancelled"):
            leaving.result(5)
        release.set()
        assert all(each.result() for each in running)
