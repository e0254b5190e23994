"""Dynamic batching of requests, with a bounded queue."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from ray_persona.runtime.serve.messages import (
    OVERLOADED,
    EncodedResponse,
    InferenceRequest,
    build_error_response,
)
from ray_persona.runtime.serve.metrics import ServiceMetrics
from ray_persona.runtime.serve.options import ServeOptions

# Concurrent calls per replica.
TARGET_CALLS = 1.5  # Serve adds replicas above this average
MAX_LARGE_CALLS = 3  # above the target, so large requests trigger scaling, and leave capacity for small ones
MAX_CALLS = 8


class ReplicaPool(Protocol):
    """The replicas that serve one endpoint."""

    name: str
    replica_count: int
    is_ready: bool

    async def score_batch(self, batch: list[InferenceRequest]) -> list[EncodedResponse]:
        """Return one response for each request in `batch`, in order."""


@dataclass(eq=False)
class _PendingRequest:
    request: InferenceRequest
    token_count: int
    response: asyncio.Future[EncodedResponse]

    def resolve(self, response: EncodedResponse) -> None:
        """Set the response, unless the request has been cancelled or has timed out."""
        if not self.response.done():
            self.response.set_result(response)


@dataclass
class _RequestQueue:
    waiting: deque[_PendingRequest] = field(default_factory=deque)
    active_calls: set[asyncio.Task] = field(default_factory=set)


class RequestBatcher:
    """Dispatches a batch when it is full or a replica is idle, never on a timer.

    A single client therefore never waits for a batch to fill, and the number of active calls, which Serve
    scales by, measures the backlog. `overhead_tokens` is added to the token count of every request.
    """

    def __init__(
        self, pool: ReplicaPool, options: ServeOptions, metrics: ServiceMetrics, overhead_tokens: int = 0
    ) -> None:
        self.pool = pool
        self._options = options
        self._metrics = metrics
        self._overhead_tokens = overhead_tokens
        self._small_queue = _RequestQueue()
        self._large_queue = _RequestQueue()  # requests over `batch_tokens`, each dispatched alone
        self._pending_count = 0

    def submit(self, request: InferenceRequest) -> asyncio.Future[EncodedResponse]:
        """Enqueue `request` and return its future response. Cancelling the future cancels the request."""
        loop = asyncio.get_running_loop()
        token_count = request.estimate_token_count()
        pending = _PendingRequest(request, token_count + self._overhead_tokens, loop.create_future())
        if self._pending_count >= self._options.max_queue:
            pending.resolve(OVERLOADED)
            return pending.response
        queue = self._large_queue if token_count > self._options.batch_tokens else self._small_queue
        timer = loop.call_later(self._options.timeout, self._expire_request, pending)

        def remove_request(_: object) -> None:
            self._pending_count -= 1
            timer.cancel()
            if pending in queue.waiting:
                queue.waiting.remove(pending)

        self._pending_count += 1
        pending.response.add_done_callback(remove_request)
        queue.waiting.append(pending)
        self._dispatch_batches()
        return pending.response

    def _expire_request(self, pending: _PendingRequest) -> None:
        detail = f"The request timed out after {self._options.timeout:g} seconds. Retry later."
        pending.resolve(build_error_response(503, detail))

    def _dispatch_batches(self) -> None:
        small, large, max_tokens = self._small_queue, self._large_queue, self._options.batch_tokens
        replica_count = max(self.pool.replica_count, 1)
        while large.waiting and len(large.active_calls) < MAX_LARGE_CALLS * replica_count:
            self._send_batch(large, [large.waiting.popleft()])
        while small.waiting and (
            len(small.active_calls) < replica_count
            or sum(pending.token_count for pending in small.waiting) >= max_tokens
        ):
            batch = [small.waiting.popleft()]
            free_tokens = max_tokens - batch[0].token_count
            while small.waiting and (free_tokens := free_tokens - small.waiting[0].token_count) >= 0:
                batch.append(small.waiting.popleft())
            self._send_batch(small, batch)

    def _send_batch(self, queue: _RequestQueue, batch: list[_PendingRequest]) -> None:
        self._metrics.observe_batch_requests(len(batch), self.pool.name)
        self._metrics.observe_batch_tokens(sum(pending.token_count for pending in batch), self.pool.name)
        call = asyncio.create_task(self.pool.score_batch([pending.request for pending in batch]))
        unresolved = {pending.response for pending in batch}

        def complete_call(_: object) -> None:
            queue.active_calls.remove(call)
            self._dispatch_batches()
            if not call.cancelled():
                for pending, response in zip(batch, call.result(), strict=True):
                    pending.resolve(response)

        def cancel_call_if_unneeded(response: asyncio.Future[EncodedResponse]) -> None:
            unresolved.remove(response)
            if not unresolved:
                call.cancel()

        queue.active_calls.add(call)
        call.add_done_callback(complete_call)
        for pending in batch:
            pending.response.add_done_callback(cancel_call_if_unneeded)
