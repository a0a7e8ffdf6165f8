"""The scheduler and block pool with no model: random arrivals, aborts and memory pressure.

A stand-in for the KV cache records in each slot everything that its content depends on, so a block that is shared,
evicted or found wrongly is caught when it is read.
"""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from lorgnette.core.adapter import NO_ADAPTER, Adapter
from lorgnette.core.prompt import BLOCK_SIZE, ImagePlan, Prompt, PromptImage, Tile
from lorgnette.engine.blocks import BlockPool
from lorgnette.engine.scheduler import Limits, Scheduler
from lorgnette.engine.sequence import Sequence

ADAPTERS = [NO_ADAPTER, Adapter({}, b"tower", b""), Adapter({}, b"", b"decoder")]
PLAN = ImagePlan((), (9,) * 20, tuple(range(1, 19)))


def random_sequence(rng, context):
    """From so few ingredients that prefixes often repeat, with equal tokens over different pixels."""
    tokens, images = [], []
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.3 and len(tokens) + 20 < context:
            images.append(
                PromptImage(
                    len(tokens), PLAN, (Tile.of(np.full((1, 1, 3), rng.randrange(2), np.uint8)),)
                )
            )
            tokens += PLAN.tokens
        else:
            tokens += [rng.randrange(2)] * rng.choice([1, 16, 23])
    tokens = tokens[: context - 1]
    prompt = Prompt(tokens, tuple(images), cache_salt=rng.choice(["", "", "", "salt"]))
    return Sequence(
        prompt, list(tokens), rng.choice([0, *[len(tokens) - 1] * 5]), rng.choice(ADAPTERS)
    )


def content(sequence, position):
    images = [
        (image.offset, image.key, sequence.adapter.vision_digest)
        for image in sequence.prompt.images
        if image.offset < position
    ]
    return (
        sequence.prompt.cache_salt,
        sequence.adapter.decoder_digest,
        sequence.tokens[: position + 1],
        images,
    )


def simulate(seed):
    rng = random.Random(seed)
    pool = BlockPool(rng.randint(2, 14))
    limits = Limits(
        rng.randint(1, 6),
        rng.choice([1, 5, 16, 50, 500]),
        rng.random() < 0.8,
        rng.choice([0, 10]),
        rng.randint(1, 2),
    )
    scheduler, context = Scheduler(pool, limits), pool.size * BLOCK_SIZE
    slots, lengths, arrivals = {}, {}, 25
    while arrivals or lengths:
        if arrivals and rng.random() < 0.2:
            sequence = random_sequence(rng, context)
            lengths[sequence] = min(context, len(sequence.tokens) + rng.randint(1, 40))
            scheduler.add(sequence)
            arrivals -= 1
        if lengths and rng.random() < 0.005:
            scheduler.remove(victim := rng.choice(list(lengths)))
            del lengths[victim]
        if rng.random() < 0.005:
            pool.forget()
        if wanted := scheduler.next_image():
            wanted[0].features[wanted[1]] = SimpleNamespace(nbytes=1)
            if rng.random() < 0.7:  # otherwise decode in between, as a server would
                continue

        step = scheduler.schedule()
        # No starvation: arrival order is kept, and the oldest advances unless it is waiting for an image.
        assert [*scheduler.running, *scheduler.waiting] == list(lengths)
        assert not lengths or (step[0].sequence is next(iter(lengths)) if step else wanted)
        assert sum(chunk.end - chunk.start for chunk in step) <= limits.tokens
        assert len({chunk.sequence.adapter for chunk in step} - {NO_ADAPTER}) <= limits.adapters
        assert len(scheduler.running) <= limits.sequences
        for chunk in step:
            sequence = chunk.sequence
            assert chunk.start < chunk.end and chunk.start <= sequence.wanted
            assert not sequence.unencoded(chunk.start)
            for position in range(chunk.start, chunk.end):
                assert pool.owners[sequence.blocks[position // BLOCK_SIZE]] == 1
                slots[sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = content(
                    sequence, position
                )
        for chunk in step:
            sequence = chunk.sequence
            for position in {*range(BLOCK_SIZE - 1, chunk.end, BLOCK_SIZE), chunk.end - 1}:
                assert slots[
                    sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
                ] == content(sequence, position)
            scheduler.commit(chunk)
            sequence.wanted = max(sequence.wanted, chunk.end)
            if chunk.end == len(sequence.tokens):
                sequence.tokens.append(rng.randrange(2))
                if len(sequence.tokens) == lengths[sequence]:
                    scheduler.remove(sequence)
                    del lengths[sequence]

        owned = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert pool.owners == [owned[block] for block in range(pool.size)]
        assert pool.available == pool.size - len(owned)
        assert not any(sequence.blocks for sequence in scheduler.waiting)
    assert sorted(pool.acquire(pool.size)) == list(range(pool.size))
    return scheduler.counts


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 2000), marks=pytest.mark.slow)]
)
def test_nothing_leaks_starves_or_reads_a_wrong_block(seeds):
    counts = sum(map(simulate, seeds), Counter())
    assert counts["num_preemptions"] > 100 and counts["prefix_cache_hits"] > 1000


def test_images_are_encoded_ahead_only_within_the_seats_and_the_byte_bound():
    def encoded_ahead(limits):
        scheduler = Scheduler(BlockPool(100), limits)
        for _ in range(9):
            prompt = Prompt(list(PLAN.tokens), (PromptImage(0, PLAN, ()),))
            scheduler.add(Sequence(prompt, list(PLAN.tokens), 19))
        while wanted := scheduler.next_image():
            wanted[0].features[wanted[1]] = SimpleNamespace(nbytes=100)
        return len(scheduler.schedule())

    assert encoded_ahead(Limits(5, 999)) == 5
    assert encoded_ahead(Limits(5, 999, feature_bytes=250)) == 3


def test_the_stalest_tail_is_evicted_first():
    pool = BlockPool(4)
    for name in b"a", b"b":
        blocks = pool.acquire(2)
        for index, block in enumerate(blocks):
            pool.publish(block, name * (index + 1))
        pool.release(blocks)
    pool.acquire(1)
    assert (len(pool.find([b"a", b"aa"])), len(pool.find([b"b", b"bb"]))) == (1, 2)
