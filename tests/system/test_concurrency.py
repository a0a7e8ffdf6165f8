import asyncio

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


def test_a_panic_becomes_an_error_and_ctrl_c_does_not():
    with pytest.raises(RuntimeError, match="index out of bounds"), panics_as_errors():
        raise BaseException("index out of bounds")
    with pytest.raises(KeyboardInterrupt), panics_as_errors():
        raise KeyboardInterrupt
