"""Chat and completions, whole and streamed, through OpenAI's own client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jsonschema
import openai
import pytest

from lorgnette import SamplingParams
from lorgnette.inputs.grammar_compiler import can_bound_whitespace
from lorgnette.sampling_params import BeamSearchParams
from server.clients import GREEDY, HELLO, LOOK, chat, complete, said
from serving import NAME, Server, ask

# OpenAI's client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

SEEDED = {"seed": 3, "n": 3, "top_p": 0.9, "frequency_penalty": 0.5, "max_tokens": 12}
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["bill", "letter"]}, "paid": {"type": "boolean"}},
    "required": ["kind", "paid"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(tiny_vlm, adapters):
    flags = ["--lora-modules", f"a={adapters[0]}", f"b={adapters[1]}"]
    flags += ["--enable-prompt-tokens-details", "--limits.prompts=3"]
    with Server(tiny_vlm, *flags, key="secret") as server:
        yield server
        server.settle()


def test_beam_search_equals_the_python_api(server, llm):
    (expected,) = llm.beam_search(["Hello"], BeamSearchParams(beam_width=3, max_tokens=5))
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 5, "temperature": 0}
    reply = complete(server, return_token_ids=True, logprobs=1, **fields)
    tokens = [choice.prompt_token_ids + choice.token_ids for choice in reply.choices]
    assert tokens == [beam.tokens for beam in expected.sequences]
    assert (
        len(
            {
                tuple(choice.token_ids)
                for choice in chat(server, LOOK, return_token_ids=True, **fields).choices
            }
        )
        == 3
    )
    assert all(len(row) <= 2 for row in reply.choices[0].logprobs.top_logprobs)
    with pytest.raises(openai.BadRequestError, match="cannot honour stop"):
        complete(server, stop=["a"], **fields)


@pytest.mark.parametrize(("side", "kept"), [(None, [12, 13]), ("right", [10, 11])])
def test_a_prompt_is_truncated_only_if_it_has_no_image(server, side, kept):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert complete(server, [10, 11, 12, 13], **fields).choices[0].prompt_token_ids == kept
    with pytest.raises(openai.BadRequestError, match="through an image"):
        chat(server, LOOK, **fields)


def test_only_a_script_may_ask_for_the_whole_context(server, llm):
    context = server.openai.models.retrieve(NAME).max_model_len
    prompt = [10] * (context - 3)
    (output,) = llm.generate([prompt], SamplingParams(max_tokens=context, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 3
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        complete(server, prompt, max_tokens=context)


def test_keys_that_clients_expect_are_there_as_null(server):
    body = {"messages": HELLO, "max_tokens": 1}
    reply = server.http.post(
        "/v1/chat/completions", json=body, headers={"X-Request-Id": "7"}
    ).json()
    assert reply["id"] == "chatcmpl-7"
    assert reply["prompt_logprobs"] is reply["system_fingerprint"] is None
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    first_event = server.http.post("/v1/chat/completions", json=body).text.split("\n")[0]
    assert json.loads(first_event.removeprefix("data: "))["usage"] is None


def test_invocations_takes_a_chat_or_a_completion(server):
    reply = server.http.post("/invocations", json={"messages": HELLO} | GREEDY).json()
    assert reply["choices"][0]["message"]["content"] == said(server, HELLO)
    reply = server.http.post("/invocations", json={"prompt": "Hello"} | GREEDY).json()
    assert reply["choices"][0]["text"] == complete(server, **GREEDY).choices[0].text
    reply = server.http.post("/invocations", json={"messages": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages")


def test_logprobs_of_chosen_tokens(server):
    fields = {"logprobs": True, "top_logprobs": 1, "return_tokens_as_token_ids": True}
    reply = chat(server, logprob_token_ids=[100, 200], max_tokens=1, **fields)
    (position,) = reply.choices[0].logprobs.content
    names = {each.token for each in position.top_logprobs}
    assert names == {"token_id:100", "token_id:200", position.token}


@pytest.mark.parametrize("options", [GREEDY, SEEDED])
@pytest.mark.parametrize("model", [NAME, "a", "b"])
def test_chat_equals_the_python_api(server, llm, loras, model, options):
    (expected,) = llm.chat(LOOK, SamplingParams(**options), lora_request=loras[model])
    reply = chat(server, LOOK, model, return_token_ids=True, **options)
    assert reply.object == "chat.completion"
    assert reply.model == model
    assert reply.prompt_token_ids == expected.prompt_token_ids
    for choice, output in zip(reply.choices, expected.outputs, strict=True):
        assert choice.index == output.index
        assert choice.message.role == "assistant"
        assert choice.message.content == output.text
        assert choice.token_ids == output.token_ids
        assert choice.finish_reason == output.finish_reason
    usage = reply.usage
    assert usage.prompt_tokens == len(expected.prompt_token_ids)
    assert usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_a_prediction_saves_steps_and_changes_nothing(server):
    options = {"seed": 1, "max_tokens": 100, "guided_regex": "[a-z]{200}"}
    text = chat(server, **options).choices[0].message.content
    parts = [{"type": "text", "text": text[:30]}, {"type": "text", "text": text[30:]}]
    for content in text, parts:
        before = server.metrics()["vllm:spec_decode_num_accepted_tokens_total"]
        reply = chat(server, prediction={"type": "content", "content": content}, **options)
        assert reply.choices[0].message.content == text
        assert server.metrics()["vllm:spec_decode_num_accepted_tokens_total"] > before + 50
    with pytest.raises(openai.BadRequestError, match="prediction has"):
        chat(server, prediction={"type": "content", "content": "x" * (2**18 + 1)})


@pytest.mark.parametrize("options", [GREEDY, SEEDED])
@pytest.mark.parametrize("prompts", [["One", "Two", "Three"], [[5, 6], [7]]])
def test_several_prompts_equal_the_python_api(server, llm, loras, prompts, options):
    expected = llm.generate(prompts, SamplingParams(**options), lora_request=loras["a"])
    reply = complete(server, prompts, "a", **options)
    texts = [answer.text for output in expected for answer in output.outputs]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in expected)
    assert complete(server, prompts[0], "a", **options).choices[0].text == texts[0]


def test_seeds(server):
    texts = [said(server, temperature=1, seed=seed) for seed in (1, 2, None, None)]
    assert len(set(texts)) == 4
    assert said(server, temperature=1, seed=1) == texts[0]


def test_chat_logprobs(server, llm):
    expected = llm.chat(HELLO, SamplingParams(**GREEDY, logprobs=3))[0].outputs[0]
    rows = chat(server, **GREEDY, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    for row, token, wanted in zip(rows, expected.token_ids, expected.logprobs, strict=True):
        assert row.logprob == wanted[token].logprob
        top_logprobs = sorted((entry.logprob for entry in wanted.values()), reverse=True)
        assert [entry.logprob for entry in row.top_logprobs] == top_logprobs
    rows = chat(server, guided_choice=["镜🙂"], logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(row.bytes) for row in rows).startswith("镜🙂".encode())
    assert not any(row.top_logprobs for row in rows)


def test_echo_scores_the_prompt(server, llm):
    (expected,) = llm.generate("the cat", SamplingParams(**GREEDY, prompt_logprobs=1))
    ids = expected.prompt_token_ids
    scores = [None]  # Nothing predicts the first token.
    for token, row in zip(ids[1:], expected.prompt_logprobs[1:], strict=True):
        scores.append(row[token].logprob)
    for prompt in "the cat", ids:
        reply = complete(server, prompt, echo=True, max_tokens=0, logprobs=1)
        (choice,) = reply.choices
        assert choice.text == "the cat"
        assert choice.logprobs.token_logprobs == scores
        assert choice.logprobs.tokens == ["the", " ", "c", "a", "t"]
        assert choice.logprobs.text_offset == [0, 3, 4, 5, 6]
        assert reply.usage.completion_tokens == 0


def test_echo_comes_before_the_answer(server, llm):
    (expected,) = llm.generate("the cat", SamplingParams(**GREEDY))
    options = GREEDY | {"echo": True, "logprobs": 1}
    whole = complete(server, "the cat", **options).choices[0]
    parts = [chunk.choices[0] for chunk in complete(server, "the cat", stream=True, **options)]
    assert whole.text == "the cat" + expected.outputs[0].text
    assert "".join(part.text for part in parts) == whole.text
    for name in "token_logprobs", "text_offset":
        joined = [value for part in parts for value in getattr(part.logprobs, name)]
        assert joined == getattr(whole.logprobs, name)

    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    continued = said(server, begun, continue_final_message=True)
    assert said(server, begun, continue_final_message=True, echo=True) == "Well" + continued


def test_a_completions_top_logprobs_start_with_its_token_and_then_fall(server):
    fields = {"echo": True, "logprobs": 3, "return_tokens_as_token_ids": True}
    logprobs = complete(server, "Hello there", **GREEDY, **fields).choices[0].logprobs
    for token, row in zip(logprobs.tokens[1:], logprobs.top_logprobs[1:], strict=True):
        assert next(iter(row)) == token
        others = list(row.values())[1:]
        assert others == sorted(others, reverse=True)


def test_cached_tokens(server):
    def usage(salt):
        return chat(server, ask("long " * 30), max_tokens=1, cache_salt=salt).usage

    first = usage("x").prompt_tokens_details
    assert first.cached_tokens == 0
    again = usage("x")
    assert 0 < again.prompt_tokens_details.cached_tokens < again.prompt_tokens
    assert first.created_cache_tokens == again.prompt_tokens_details.cached_tokens
    assert again.prompt_tokens_details.created_cache_tokens == 0
    assert usage("y").prompt_tokens_details.cached_tokens == 0


def test_defaults_of_max_tokens(server):
    assert chat(server, ask("x" * 950), ignore_eos=True).usage.total_tokens == 1024
    assert complete(server, [5] * 1000, ignore_eos=True, max_tokens=None).usage.total_tokens == 1024
    assert complete(server, ignore_eos=True).usage.completion_tokens == 16
    with_both = chat(server, ignore_eos=True, max_tokens=9, max_completion_tokens=3)
    assert with_both.usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("call", "fields", "message"),
    [
        (complete, {"prompt": ["a"] * 4}, "limits.prompts"),
        (complete, {"prompt": [[5], [10**6]]}, "Prompt 2"),
        (complete, {"prompt": []}, "(?i)prompt"),
        (complete, {"best_of": 2}, "best_of"),
        (chat, {"temperature": "hot"}, "temperature"),
        (chat, {"tools": [{"type": "function"}]}, "tools"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"logprobs": True, "top_logprobs": 21}, "max_logprobs"),
        (chat, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (chat, {"guided_regex": "a", "guided_choice": ["a"]}, "one"),
        (chat, {"response_format": {"type": "json_schema"}}, "schema"),
        (chat, {"guided_regex": "(", "stream": True}, "regex"),
    ],
)
def test_refusals(server, call, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        call(server, **fields)
    assert caught.value.response.json()["error"]["code"] == 400
    assert caught.value.type == "BadRequestError"


@pytest.mark.skipif(not can_bound_whitespace(), reason="llguidance is older than 1.8")
def test_constrained_and_free_requests_share_a_batch(server, answers):
    def fits_schema(text):
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))

    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    forms = [
        ({"response_format": response_format}, fits_schema),
        ({"guided_json": json.dumps(SCHEMA)}, fits_schema),
        ({"structured_outputs": {"json": SCHEMA}}, fits_schema),
        ({"response_format": {"type": "json_object"}, "max_tokens": 4}, re.compile(r"\s*\{").match),
        ({"guided_regex": r"[0-9]{3}-[a-f]{2}"}, re.compile(r"[0-9]{3}-[a-f]{2}").fullmatch),
        ({"guided_choice": ["yes", "no"]}, re.compile("yes|no").fullmatch),
        ({"guided_grammar": 'root ::= "a" ("b" | "c")'}, re.compile("ab|ac").fullmatch),
    ]
    free = {}
    constrained = []
    with ThreadPoolExecutor(len(answers) * (1 + len(forms))) as pool:
        for model in answers:
            free[model] = pool.submit(said, server, model=model)
            for fields, is_valid in forms:
                text = pool.submit(said, server, model=model, **({"max_tokens": None} | fields))
                constrained.append((text, is_valid, model, fields))
    assert {model: text.result() for model, text in free.items()} == answers
    for text, is_valid, model, fields in constrained:
        assert is_valid(text.result()), (model, fields)


class Answer(NamedTuple):
    text: str
    finish_reason: str
    stop_reason: str | None


def streamed(call, server, **fields):
    """Checks that the stream agrees with the whole reply, and returns each choice's `Answer`."""
    whole = call(server, **fields)
    *chunks, last = call(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.total_tokens == whole.usage.total_tokens
    chunk_object = "chat.completion.chunk" if call is chat else "text_completion"
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, chunk_object)}

    all_parts = [part for chunk in chunks for part in chunk.choices]
    answers = []
    for choice in whole.choices:
        parts = [part for part in all_parts if part.index == choice.index]
        if call is chat:
            assert parts[0].delta.role == "assistant"
            text = "".join(part.delta.content for part in parts)
            assert text == choice.message.content
        else:
            text = "".join(part.text for part in parts)
            assert text == choice.text
        assert all(part.finish_reason is None for part in parts[:-1])
        assert parts[-1].finish_reason == choice.finish_reason
        assert parts[-1].stop_reason == choice.stop_reason
        answers.append(Answer(text, choice.finish_reason, choice.stop_reason))
    return answers


@pytest.mark.parametrize("call", [chat, complete])
def test_streams_split_no_character(server, call):
    words = "镜头 👩‍🔬 é\u2028。" * 3
    answers = streamed(call, server, guided_choice=[words], n=2, max_tokens=200)
    assert answers == [Answer(words, "stop", None)] * 2


@pytest.mark.parametrize("call", [chat, complete])
@pytest.mark.parametrize("included", [False, True])
def test_stop_strings_across_tokens(server, llm, call, included):
    # Drawn from their bytes, these characters come whole now and then.
    tokens = llm.get_tokenizer().encode("中a")
    fields = {"allowed_token_ids": tokens, "temperature": 2, "seed": 1, "max_tokens": 500}
    (unstopped,) = streamed(call, server, **fields)
    stop = re.search(r".中.", unstopped.text[1:])[0]
    end = unstopped.text.index(stop)
    if included:
        end += len(stop)
    fields |= {"stop": ["never", stop], "include_stop_str_in_output": included}
    assert streamed(call, server, **fields) == [Answer(unstopped.text[:end], "stop", stop)]
