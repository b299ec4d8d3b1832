"""Heavy work starts one piece at a time, and a slow piece holds up no other for long."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from router.api.turnstile import Turnstile


def run_together(head_start_s, work, count):
    async def run():
        with ThreadPoolExecutor(count) as threads:
            turnstile = Turnstile(threads, head_start_s)
            runs = [turnstile.run(work, i) for i in range(count)]
            return await asyncio.gather(*runs, return_exceptions=True)

    return asyncio.run(run())


def test_short_pieces_never_overlap_even_if_they_fail():
    events = []

    def work(i):
        events.append(i)
        time.sleep(0.01)
        events.append(i)
        return 2 // i

    failed, *results = run_together(60, work, 3)
    assert events == [0, 0, 1, 1, 2, 2]
    assert isinstance(failed, ZeroDivisionError)
    assert results == [2, 1]


def test_long_pieces_run_side_by_side():
    all_running = threading.Barrier(3, timeout=30)
    assert set(run_together(0.001, lambda _: all_running.wait(), 3)) == {0, 1, 2}


def test_work_that_is_cancelled_before_it_starts_never_runs():
    may_end, ran = threading.Event(), []

    async def run():
        with ThreadPoolExecutor(1) as threads:
            threads.submit(may_end.wait)
            turnstile = Turnstile(threads, 60)
            left = asyncio.create_task(turnstile.run(ran.append, "left"))
            await asyncio.sleep(0)
            left.cancel()
            await asyncio.sleep(0.01)
            may_end.set()
            await turnstile.run(ran.append, "stayed")

    asyncio.run(run())
    assert ran == ["stayed"]
