"""Injects faults and pauses into the processes of test_traffic.py's server.

A request's cache_salt says where it is to fail. Images fail by their content, because requests
share them.
"""

import os
import sys
import time
from pathlib import Path

POLL_SECONDS = 0.002


def before(owner, name, hook):
    original = getattr(owner, name)

    def hooked(*args):
        hook(*args)
        return original(*args)

    setattr(owner, name, hooked)


def fail_if(condition, error_class=RuntimeError):
    """The message holds an address and a path, neither of which a client may see."""
    if condition:
        raise error_class(f"injected at {object()} in {__file__}")


def is_due(sequence, salt):
    """Whether the request asked for this fault, and its answer is under way."""
    answer_length = len(sequence.token_ids) - len(sequence.prompt.token_ids)
    return sequence.prompt.cache_salt == salt and answer_length > 3


def inject_server_faults():
    from lorgnette.inputs import prompts
    from lorgnette.inputs.media import images
    from lorgnette.system.channel import Channel

    def decode(image, _):
        fail_if(image.size == (13, 13), MemoryError)

    def cut(_, prompt):
        fail_if(prompt.cache_salt == "cut")

    def send(_, message, *__):
        fail_if(hasattr(message, "prompt") and message.prompt.cache_salt == "send", MemoryError)

    before(images, "_as_viewed", decode)
    before(prompts.PromptReader, "cut", cut)
    before(Channel, "send", send)


def pause_decoding_of_huge_images():
    """Each decoding makes the file `decoding` in TMPDIR, and waits until the test removes it."""
    from lorgnette.inputs.media import images

    marker = Path(os.environ["TMPDIR"], "decoding")

    def decode(image, _):
        if image.size == (8000, 8000):
            marker.touch()
            while marker.exists():
                time.sleep(POLL_SECONDS)

    before(images, "_as_viewed", decode)


def inject_engine_faults():
    from lorgnette.engine import encoder, engine, request, runner

    def add(_, request):
        fail_if(request.prompt.cache_salt == "add", FileNotFoundError)

    def encode(_, image, *__):
        is_blank = len({tile.key for tile in image.tiles}) == 1
        fail_if(is_blank)

    def forward(_, scheduled):
        fail_if(any(is_due(chunk.sequence, "forward") for chunk in scheduled))

    def spoil_logits(_, logits):
        for row, values in zip(logits.rows, logits.values.numpy(), strict=True):
            if is_due(row.chunk.sequence, "nan"):
                values[0] = float("nan")

    def plan(_, sequence, *__):
        fail_if(is_due(sequence, "sampler"))

    def accept(_, sequence, sampled):
        fail_if(is_due(sequence, "panic"), BaseException)

    before(engine.Engine, "add", add)
    before(encoder.ImageEncoder, "advance", encode)
    before(runner.ModelRunner, "run", forward)
    before(engine.Engine, "_accept", spoil_logits)
    before(request.RequestState, "plan", plan)
    before(request.RequestState, "accept", accept)


def pause_engine_until_aborts():
    """Once a request with the salt "leaving" is under way, no step runs until it is aborted."""
    from lorgnette.engine.engine import Engine
    from lorgnette.engine.request import RequestState

    awaited_ids = set()
    original_step = Engine.step

    def accept(state, sequence, sampled):
        if is_due(sequence, "leaving"):
            awaited_ids.add(state.request.id)

    def abort(_, request_id):
        awaited_ids.discard(request_id)

    def step(engine):
        if awaited_ids:
            time.sleep(POLL_SECONDS)
            return []
        return original_step(engine)

    before(RequestState, "accept", accept)
    before(Engine, "abort", abort)
    Engine.step = step


if "serve" in sys.orig_argv:
    inject_server_faults()
    pause_decoding_of_huge_images()
elif "lorgnette.process.engine_loop" in sys.orig_argv:
    inject_engine_faults()
    pause_engine_until_aborts()
