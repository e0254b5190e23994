"""Thread-level parallelism for operations that are too small for torch's intra-op parallelism."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_MIN_ITEMS_PER_THREAD = 4  # with fewer, starting the threads costs as much as it gains


def map_on_cores[Item](function: Callable[[Item], Tensor], items: Sequence[Item]) -> list[Tensor]:
    """Apply `function` to `items` in order, without gradients, on one single-threaded worker per core."""
    function, thread_count = torch.no_grad()(function), torch.get_num_threads()
    if thread_count == 1 or len(items) < _MIN_ITEMS_PER_THREAD * thread_count:
        return list(map(function, items))
    try:
        with ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(thread_count)  # the latest call also sets the default for new threads
