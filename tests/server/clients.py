"""Calls through OpenAI's own client, which several modules of tests share."""

from serving import NAME, ask
from tiny import picture

PICTURE = picture(100, 80)
HELLO = ask("Hello")
LOOK = ask("Look", PICTURE)
GREEDY = {"temperature": 0, "max_tokens": 12}


def chat(server, messages=HELLO, model=NAME, stream=False, **fields):
    return server.openai.chat.completions.create(
        model=model, messages=messages, stream=stream, extra_body=fields
    )


def complete(server, prompt="Hello", model=NAME, stream=False, **fields):
    return server.openai.completions.create(
        model=model, prompt=prompt, stream=stream, extra_body=fields
    )


def said(server, messages=LOOK, model=NAME, **fields):
    """The text of a greedy answer."""
    reply = chat(server, messages, model, **(GREEDY | fields))
    return reply.choices[0].message.content
