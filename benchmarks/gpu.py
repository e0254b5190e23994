"""The three models on one GPU against their stock versions, from masked text and without Ray.

Stock scoring is fp16, at the fastest of several batch sizes. It is timed twice: from text, like the product,
and on batches prepared in advance, as if other processes did the preprocessing.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks import recurrent, trignet
from benchmarks.corpora import build_post_sampler
from benchmarks.harness import BenchmarkRunner, ResultRow, Trial, list_precisions
from benchmarks.stock.trignet import StockTrigNet
from ray_persona.errors import InputError

POST_COUNT, POST_BATCH_SIZES = 65_536, (256, 1024, 4096)
USER_COUNT, USER_BATCH_SIZES = 512, (4, 16, 64)
STOCK_SAMPLE_DIVISOR = 8  # the stock models are timed on an eighth as many examples


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure scoring and training on the GPU."""
    if not torch.cuda.is_available():
        raise InputError("The benchmark `gpu` needs an NVIDIA GPU and a CUDA build of torch.")
    precision = list_precisions("cuda")[0]
    post_count, user_count = runner.scale_size(POST_COUNT), runner.scale_size(USER_COUNT)
    for build_case in (recurrent.build_c2w2s4pt_case, recurrent.build_su4mlc_case):
        case = build_case(paper_size=True).drop_inexact_baselines()
        cuda_network = copy.deepcopy(case.network).cuda()
        trial = recurrent.build_scoring_trial(cuda_network, precision, build_post_sampler(post_count))
        (stock,) = case.baselines.values()
        sample_posts = build_post_sampler(post_count // STOCK_SAMPLE_DIVISOR)
        yield from measure_scoring(runner, case.name, trial, stock, POST_BATCH_SIZES, sample_posts)
        yield from recurrent.measure_training(runner, case, "cuda")
    for name, settings in (("MiniLM-L6", {}), ("BERT-base", trignet.BERT_BASE_SETTINGS)):
        network = trignet.build_network(**settings)
        stock = StockTrigNet(network)
        sample_users = trignet.build_user_sampler(user_count // STOCK_SAMPLE_DIVISOR)
        trial = trignet.build_scoring_trial(network.cuda(), precision, trignet.build_user_sampler(user_count))
        yield from measure_scoring(runner, f"TrigNet, {name}", trial, stock, USER_BATCH_SIZES, sample_users)
    yield from trignet.measure_training(runner, "cuda", user_count=32)


def measure_scoring(
    runner: BenchmarkRunner,
    name: str,
    trial: Trial,
    stock: Any,
    batch_sizes: Sequence[int],
    sample_examples: Callable[[], pa.Array],
) -> Iterator[ResultRow]:
    """Compare `trial` with `stock` at its fastest batch size, with and without timing its preprocessing."""
    stock = copy.deepcopy(stock).to("cuda", torch.float16).eval()

    def prepare_batches(batch_size: int, collect: Callable[[Iterator[Any]], Any]) -> tuple[Any, int]:
        examples = sample_examples()
        batches = (
            stock.prepare(examples[start : start + batch_size].to_pylist())
            for start in range(0, len(examples), batch_size)
        )
        return collect(batches), len(examples.flatten() if pa.types.is_list(examples.type) else examples)

    @torch.inference_mode()
    def score_batches(batches: Iterable[Any], post_count: int) -> int:
        for batch in batches:
            stock(*batch)
        torch.cuda.synchronize()
        return post_count

    # `iter` leaves the generator to the timed run; `list` consumes it during set-up.
    modes: dict[str, Callable[[Iterator[Any]], Any]] = {"from text": iter, "on prepared batches": list}
    stock_trials = {
        f"{mode} {size}": Trial(
            lambda inputs: score_batches(*inputs), partial(prepare_batches, size, collect)
        )
        for mode, collect in modes.items()
        for size in batch_sizes
    }
    rates = runner.measure_rates(stock_trials | {"product": trial})
    for mode in modes:
        _, best_size = max((np.median(rates[f"{mode} {size}"]), size) for size in batch_sizes)
        baseline = f"stock, fp16, {mode}, batches of {best_size}"
        yield ResultRow(
            f"{name}, tweets, on the GPU", baseline, rates["product"], rates[f"{mode} {best_size}"]
        )
