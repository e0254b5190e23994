"""The batcher against a mock pool, and the replica ranges."""

import asyncio
import functools

import pytest

from ray_persona import InputError
from ray_persona.runtime.serve.batching import MAX_LARGE_CALLS, RequestBatcher
from ray_persona.runtime.serve.messages import EncodedResponse, InferenceRequest
from ray_persona.runtime.serve.metrics import LocalMetrics
from ray_persona.runtime.serve.options import ServeOptions


class BlockingPool:
    """Blocks until `unblocked` is set, then responds to each request with its user id."""

    name, replica_count, is_ready = "blocking", 1, True

    def __init__(self, **options):
        self.batches, self.cancelled_count, self.unblocked = [], 0, asyncio.Event()
        self.batcher = RequestBatcher(self, ServeOptions(batch_tokens=100, **options), LocalMetrics())

    async def score_batch(self, batch):
        self.batches.append("".join(request.user_id for request in batch))
        try:
            await self.unblocked.wait()
        except asyncio.CancelledError:
            self.cancelled_count += 1
            raise
        return [EncodedResponse(200, request.user_id) for request in batch]

    async def submit(self, user_ids, token_count):
        responses = [
            self.batcher.submit(InferenceRequest(["x" * 4 * (token_count - 2)], user_id))
            for user_id in user_ids
        ]
        await run_pending_callbacks()
        return responses


async def run_pending_callbacks():
    for _ in range(10):
        await asyncio.sleep(0)


def run_async(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


@run_async
async def test_first_request_is_sent_alone_and_later_ones_are_batched():
    pool = BlockingPool()
    responses = await pool.submit("abcdefgh", 30)
    assert pool.batches == ["a", "bcd", "efg"]
    pool.unblocked.set()
    assert [response.body for response in await asyncio.gather(*responses)] == list("abcdefgh")
    assert pool.batches == ["a", "bcd", "efg", "h"]


@run_async
async def test_large_requests_do_not_block_small_ones():
    pool = BlockingPool()
    await pool.submit("ABCDEFGHIJ", 5000)
    await pool.submit("s", 10)
    assert pool.batches == [*"ABCDEFGHIJ"[:MAX_LARGE_CALLS], "s"]


@run_async
async def test_full_queue_returns_429_until_drained():
    pool = BlockingPool(max_queue=3)
    *accepted, rejected = await pool.submit("abcd", 10)
    error = rejected.result().to_http_response()
    assert (error.status_code, error.headers["Retry-After"]) == (429, "1")
    pool.unblocked.set()
    await asyncio.gather(*accepted)
    assert [(await response).status for response in await pool.submit("efg", 10)] == [200] * 3


@run_async
async def test_cancellation_affects_only_that_request():
    pool = BlockingPool()
    a, b, c, d, e = await pool.submit("abcde", 10)
    b.cancel()
    await run_pending_callbacks()
    a.cancel()
    await run_pending_callbacks()
    c.cancel()
    await run_pending_callbacks()
    assert (pool.batches, pool.cancelled_count) == (["a", "cde"], 1)
    pool.unblocked.set()
    assert [(await d).body, (await e).body] == ["d", "e"]


@run_async
async def test_requests_time_out():
    pool = BlockingPool(timeout=0.01)
    assert [response.status for response in await asyncio.gather(*await pool.submit("ab", 10))] == [503, 503]


def test_profile_replica_range_defaults_to_general_range():
    def get_ranges(**values):
        return [ServeOptions.parse(values).get_replica_range(pool) for pool in ("posts", "profiles")]

    assert get_ranges(min_replicas=0, max_replicas=4) == [(0, 4), (0, 4)]
    assert get_ranges(min_replicas=3, max_replicas=4, max_profile_replicas=2) == [(3, 4), (2, 2)]
    assert get_ranges(min_replicas=2, min_profile_replicas=0, max_profile_replicas=9) == [(2, 2), (0, 9)]
    with pytest.raises(InputError, match="min_profile_replicas = 3 exceeds max_replicas = 2"):
        get_ranges(min_profile_replicas=3, max_replicas=2)
