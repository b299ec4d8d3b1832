import asyncio
import gc

from deploy.runtime.waiting import wait_for_all


def test_a_wait_that_is_cancelled_logs_no_traceback(caplog):
    async def cancel_a_wait():
        waiting = asyncio.create_task(wait_for_all([asyncio.Event().wait()], 600))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])

    asyncio.run(cancel_a_wait())
    gc.collect()
    assert [record.message for record in caplog.records if "Gathering" in record.message] == []
