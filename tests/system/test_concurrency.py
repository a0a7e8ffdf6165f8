import asyncio
import threading

import pytest

from lorgnette.core.errors import InputError
from lorgnette.system.concurrency import CancellationToken, WeightedSemaphore, start_thread
from lorgnette.system.panics import panics_as_errors

DEADLINE = 60  # seconds, against a hang


def test_callers_enter_in_order_and_a_large_one_enters_alone():
    semaphore = WeightedSemaphore(10)
    inside = []
    seen = []

    async def use(amount):
        async with semaphore.hold_async(amount):
            inside.append(amount)
            seen.append(list(inside))
            await asyncio.sleep(0.01)
            inside.remove(amount)

    async def use_all():
        await asyncio.gather(*map(use, [6, 4, 25, 1, 2]))

    asyncio.run(use_all())
    assert seen == [[6], [6, 4], [25], [1], [1, 2]]


def test_a_cancelled_thread_stops_waiting_and_holds_nothing():
    semaphore = WeightedSemaphore(1)
    cancellation = CancellationToken()

    def use(cancellation):
        with semaphore.hold(1, cancellation):
            return "entered"

    with semaphore.hold(1, CancellationToken()):
        waiting = start_thread(use, cancellation)
        cancellation.cancel()
        with pytest.raises(InputError, match="cancelled"):
            waiting.result(DEADLINE)
    assert start_thread(use, CancellationToken()).result(DEADLINE) == "entered"


def test_a_thread_keeps_its_room_after_its_caller_is_cancelled():
    semaphore = WeightedSemaphore(1)
    started = threading.Event()
    may_end = threading.Event()
    events = []

    def slow():
        started.set()
        may_end.wait(DEADLINE)
        events.append("the first ended")

    async def enter():
        async with semaphore.hold_async():
            events.append("the second entered")

    async def main():
        first = asyncio.create_task(semaphore.call_on_thread(slow))
        await asyncio.to_thread(started.wait, DEADLINE)
        first.cancel()
        await asyncio.wait([first])
        second = asyncio.create_task(enter())
        await asyncio.sleep(0)  # This lets it enter, if there is room.
        may_end.set()
        await asyncio.wait_for(second, DEADLINE)

    asyncio.run(main())
    assert events == ["the first ended", "the second entered"]


def test_a_panic_becomes_an_error_and_ctrl_c_does_not():
    with pytest.raises(RuntimeError, match="index out of bounds"), panics_as_errors():
        raise BaseException("index out of bounds")
    with pytest.raises(KeyboardInterrupt), panics_as_errors():
        raise KeyboardInterrupt
