"""Requests that a server must refuse, for test_traffic.py."""

import base64
import io
import shutil
from typing import NamedTuple

from PIL import Image

from adapters import WEIGHTS, read_tensors, write_tensors
from serving import ask, data_url
from tiny import picture

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
LOAD = "/v1/load_lora_adapter"
LONG = "x" * 9999  # An error may repeat only the start of this.


class BadRequest(NamedTuple):
    path: str
    body: dict | bytes
    word: str  # which the refusal must hold
    status: int = 400


def chat(text="what is in the picture?", *images, **options):
    """A good body, unless `options` spoil it."""
    body = {"messages": ask(text, *images), "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    return body | options


def bad_json():
    for raw in b'{"messages": [', b'{"messages": "\xff"}', b"[" * 100_000, b"[]":
        yield BadRequest(CHAT, raw, "JSON")


def bad_fields():
    for name, value in [
        ("messages", []),
        ("messages", LONG),
        ("temperature", float("nan")),
        ("temperature", 10**400),
        ("top_p", float("inf")),
        ("top_k", LONG),
        ("n", 129),
        ("n", 0),
        ("max_tokens", 512),
        ("min_tokens", 10**9),
        ("logit_bias", {"99999": 1}),
        ("logit_bias", {LONG: 1}),
        ("stop_token_ids", [99999]),
        ("allowed_token_ids", [-1]),
        ("stop", ["x"] * 65),
        ("stop", "x" * 1025),
        ("cache_salt", "x" * 1025),
        ("chat_template", "{{ 1 }}"),
        ("prompt_embeds", "AAAA"),
        ("best_of", 2),
        ("tools", [{}]),
        ("mm_processor_kwargs", {LONG: 1}),
    ]:
        yield BadRequest(CHAT, chat(**{name: value}), name)
    yield BadRequest(CHAT, chat(model=LONG), "'a0'", 404)


def bad_images(site, folder):
    def inline(data):
        return f"data:image/png;base64,{base64.b64encode(data).decode()}"

    file = folder / "page.png"
    picture(100, 90).save(file)
    tiff = io.BytesIO()
    picture(9, 9).save(tiff, "TIFF", save_all=True, append_images=[picture(9, 9)])
    for url, word in [
        ("data:image/png;base64,@@@@", "base64"),
        (inline(b""), "empty"),
        (inline(b"<html>"), "HTML"),
        (inline(file.read_bytes()[:-999]), "truncated"),
        (inline(b"%PDF-1.4"), "convert"),
        (inline(b"<svg>"), "SVG"),
        (inline(tiff.getvalue()), "2 pages"),
        (data_url(Image.new("1", (8000, 8001))), "limits.image_pixels"),
        (f"{site}/missing", "404"),
        (f"{site}/loop", "limits.redirects"),
        (f"{site}/silent", "limits.download_seconds"),
        (f"{site}/endless", "limits.download_bytes"),
        (file.as_uri(), "allowed_local_media_path"),
        (str(file), "allowed_local_media_path"),
        (LONG, "Image 1"),
    ]:
        yield BadRequest(CHAT, chat("look", url), word)


def bad_structured_outputs():
    deep_schema = {}
    for _ in range(70):
        deep_schema = {"type": "array", "items": deep_schema}
    for kind, value in [
        ("json", {"type": LONG}),
        ("json", deep_schema),
        ("json", "{"),
        ("regex", f"({LONG}"),
        ("grammar", "start: nowhere"),
    ]:
        yield BadRequest(CHAT, chat(structured_outputs={kind: value}, ignore_eos=False), kind)


def bad_prompts():
    for kind in "input_audio", "video_url", "image_embeds":
        part = {"type": kind, kind: {"url": LONG}}
        yield BadRequest(CHAT, {"messages": [{"role": "user", "content": [part]}]}, kind)
    yield BadRequest(CHAT, chat("\ud800"), "surrogate")
    yield BadRequest(CHAT, chat(LONG), "512")
    yield BadRequest(CHAT, chat("many", *[picture(100, 90)] * 16), "512")
    yield BadRequest(COMPLETIONS, {"prompt": [99999]}, "99999")
    yield BadRequest(COMPLETIONS, {"prompt": "<image>"}, "<image>")
    yield BadRequest(COMPLETIONS, {"prompt": ["x"] * 1025}, "limits.prompts")


def bad_adapters(sound_adapter, folder):
    """Each would replace the adapter a0 by a damaged copy of `sound_adapter`."""
    tensors = read_tensors(sound_adapter)
    name, weight = next(iter(tensors.items()))

    def replace_by(copy, word):
        body = {"lora_name": "a0", "lora_path": str(copy), "load_inplace": True}
        return BadRequest(LOAD, body, word)

    for kind, change, word in [
        ("shape", {name: weight[:, :-1]}, "lora_A"),
        ("nan", {name: weight * float("nan")}, "NaN"),
        ("unplaced", {"base_model.model.nowhere.lora_A.weight": weight}, "nowhere"),
    ]:
        changed = shutil.copytree(sound_adapter, folder / kind)
        write_tensors(changed, tensors | change)
        yield replace_by(changed, word)

    cut = shutil.copytree(sound_adapter, folder / "cut")
    (cut / WEIGHTS).write_bytes((cut / WEIGHTS).read_bytes()[:-9])
    yield replace_by(cut, "safetensors")

    pickled = shutil.copytree(sound_adapter, folder / "pickled")
    (pickled / WEIGHTS).rename(pickled / "adapter_model.bin")
    yield replace_by(pickled, "safetensors")


def all_bad_requests(site, sound_adapter, folder):
    return [
        *bad_json(),
        *bad_fields(),
        *bad_images(site, folder),
        *bad_structured_outputs(),
        *bad_prompts(),
        *bad_adapters(sound_adapter, folder),
    ]
