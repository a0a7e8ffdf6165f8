"""Image embeddings over HTTP, through OpenAI's own client."""

import openai
import pytest
import torch
import transformers

from adapters import make_adapter
from payloads import embeds_chat, payload
from server.clients import GREEDY, LOOK, PICTURE, chat, said
from serving import NAME, Server

pytestmark = pytest.mark.slow  # It starts servers of its own.


@pytest.fixture(scope="module")
def server(tiny_vlm, adapters, tmp_path_factory):
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vlm)
    folder = tmp_path_factory.mktemp("decoder")
    make_adapter(model, folder, 0, strength=1.0, target_modules=["up_proj"])
    flags = ["--enable-mm-embeds", "--lora-modules", f"all={adapters[0]}", f"decoder={folder}"]
    with Server(tiny_vlm, *flags) as server:
        yield server
        server.settle()


@pytest.fixture(scope="module")
def rows(llm):
    return llm.encode_images(PICTURE)[0].tensor


def look(rows):
    return embeds_chat({"image_embeds": payload(rows), "image_sizes": PICTURE.size}, uuid="a")


@pytest.mark.parametrize("model", [NAME, "decoder"])
def test_embeddings_give_the_answer_of_their_image(server, rows, model):
    expected = said(server, LOOK, model)
    assert said(server, look(rows), model) == expected
    assert said(server, look(-rows), model) != expected
    chunks = chat(server, look(rows), model, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_a_string_alone_is_one_tile(server, llm):
    one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
    (embeddings,) = llm.encode_images(PICTURE, **one_tile)
    messages = embeds_chat(payload(embeddings.tensor[None]))
    assert said(server, messages) == said(server, LOOK, **one_tile)


def test_embeddings_are_tokenized_as_their_image(server, rows):
    def tokens(messages):
        return server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]

    assert tokens(look(rows)) == tokens(LOOK)


@pytest.mark.parametrize("stream", [False, True])
def test_embeddings_do_not_skip_the_tower_of_an_adapter(server, rows, stream):
    with pytest.raises(openai.BadRequestError, match="did not pass through"):
        chat(server, look(rows), "all", stream)


def test_a_bad_payload_gets_a_short_400(server, rows):
    for messages in (
        look(rows * torch.nan),
        look(rows.to_sparse()),
        look(rows[:1, :1].clone().expand(10**9, rows.shape[1])),
        look(rows[1:]),
        embeds_chat("A" * 100_001),
        embeds_chat({"A" * 100_000: ""}),
        embeds_chat(rows.tolist()),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(server, messages)
        assert len(refusal.value.body["message"]) < 300


def test_the_largest_floats_harm_no_later_request(server, rows, answers):
    largest = torch.full_like(rows, torch.finfo(torch.float32).max)
    chat(server, look(largest), **GREEDY)
    assert said(server, look(rows), cache_salt="new") == answers[NAME]


def test_without_the_flag_the_refusal_names_it(tiny_vlm, rows):
    with (
        Server(tiny_vlm) as server,
        pytest.raises(openai.BadRequestError, match="--enable-mm-embeds"),
    ):
        chat(server, look(rows))
