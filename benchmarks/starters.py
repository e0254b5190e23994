"""The starters through `ray_persona.load`, from raw text to an Arrow table."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch

from benchmarks.corpora import build_post_sampler, load_raw_tweets
from benchmarks.harness import BenchmarkRunner, ResultRow, Trial
from benchmarks.stock.c2w2s4pt import StockC2W2S4PT
from benchmarks.stock.su4mlc import StockSU4MLC
from benchmarks.stock.trignet import build_minilm_trial
from ray_persona import load
from ray_persona.models.serialization import load_model
from ray_persona.text.normalization import clean_texts, mask_texts

STOCK_CLASSES: dict[str, Any] = {"big5": StockC2W2S4PT, "emotion": StockSU4MLC}
PRECISIONS = ("auto", "fp32")


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure `predict` on large batches and on single posts."""
    trials = {"stock": build_minilm_trial()}
    for precision in PRECISIONS:
        scorer = load(list(STOCK_CLASSES), precision)
        sample_posts = build_post_sampler(runner.scale_size(4000), load_raw_tweets)
        trials[precision] = Trial(lambda posts, scorer=scorer: len(scorer.predict(posts)), sample_posts)
    rates = runner.measure_rates(trials)
    for precision in PRECISIONS:
        workload = f"`predict`, `big5` and `emotion` together, {precision}"
        yield ResultRow(workload, "stock MiniLM-L6", rates[precision], rates["stock"])
    for name, stock_class in STOCK_CLASSES.items():
        yield measure_single_posts(runner, name, stock_class(load_model(name).network).eval())


def measure_single_posts(runner: BenchmarkRunner, name: str, stock: Any) -> ResultRow:
    """Compare one post per call, after a warm-up on 2,000 others. Both use the product's text cleaning."""
    scorer, post_count = load(name), runner.scale_size(200)
    scorer.predict(load_raw_tweets(2000, 100_000))

    def score_with_product(posts: pa.Array) -> int:
        return sum(len(scorer.predict([post])) for post in posts.to_pylist())

    @torch.inference_mode()
    def score_with_stock(posts: pa.Array) -> int:
        for post in posts.to_pylist():
            stock(*stock.prepare(mask_texts(clean_texts(pa.array([post]))).to_pylist()))
        return len(posts)

    rates = runner.measure_rates(
        {
            "product": Trial(score_with_product, build_post_sampler(post_count, load_raw_tweets)),
            "stock": Trial(score_with_stock, build_post_sampler(post_count, load_raw_tweets)),
        }
    )
    workload = f"`predict`, `{name}`, one post per call"
    return ResultRow(workload, "the stock model", rates["product"], rates["stock"])
