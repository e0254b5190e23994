"""Print the total posts per second of models without Ray or file I/O, in one process per core.

    python -m benchmarks.bare_models {starters,minilm} POSTS_PER_CORE [CORPUS]

Rates are per second of CPU time, which excludes the time spent suspended between time slices.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.corpora import load_masked_tweets
from benchmarks.harness import limit_to_one_core
from benchmarks.time_slicing import CORE_COUNT
from ray_persona import load
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.reading import read_table
from ray_persona.inference.batch import PostBatch
from ray_persona.inference.preprocessing import preprocess_posts
from ray_persona.models.config import STARTERS
from ray_persona.runtime.memory import tune_memory

Workload = Callable[[], object]


def prepare_starters(post_count: int, core_index: int, corpus_path: str) -> Workload:
    """Load the starters and preprocess one core's posts, so that only prediction is timed."""
    table, scorer = pq.read_table(corpus_path), load(STARTERS)
    start = core_index * post_count
    table = table.take(pc.sort_indices(table["user_id"])[start : start + post_count])
    batch = PostBatch.from_complete_users(
        scorer.configs, preprocess_posts(read_table(table, ReadOptions()).posts)
    )
    calls = [(scorer.get_predictor(config), batch.get_model_inputs(config)) for config in scorer.configs]
    return lambda: [predictor.predict(examples) for predictor, examples in calls]


def prepare_minilm(post_count: int, core_index: int) -> Workload:
    """Load stock MiniLM-L6, and warm it up on posts that no core is timed on."""
    from benchmarks.stock.trignet import build_minilm_trial

    encode = build_minilm_trial().run
    encode(load_masked_tweets(64, CORE_COUNT * post_count))
    return partial(encode, load_masked_tweets(post_count, core_index * post_count))


_PREPARE_FUNCTIONS: dict[str, Callable[..., Workload]] = {
    "starters": prepare_starters,
    "minilm": prepare_minilm,
}


def _measure_core_rate(name: str, post_count: int, arguments: list[str], core_index: int) -> float:
    tune_memory()
    with limit_to_one_core():
        workload = _PREPARE_FUNCTIONS[name](post_count, core_index, *arguments)
        start = time.process_time()
        workload()
        return post_count / (time.process_time() - start)


if __name__ == "__main__":
    name, posts_per_core, *arguments = sys.argv[1:]
    with ProcessPoolExecutor(CORE_COUNT, multiprocessing.get_context("spawn")) as pool:
        measure_rate = partial(_measure_core_rate, name, int(posts_per_core), arguments)
        rates = list(pool.map(measure_rate, range(CORE_COUNT)))
    print(sum(rates))
