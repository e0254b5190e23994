"""C2W2S4PT and SU4MLC against stock PyTorch: scoring from masked text, and a training step.

In both implementations the traits share their GRUs, and labels are decoded by threshold. Stock is fp32, in
batches of 64. Weights are random, which does not affect the cost. Each timed run has new posts and an empty
word cache.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import yaml

from benchmarks.corpora import (
    PostLoader,
    build_post_sampler,
    generate_random_posts,
    load_chinese_posts,
    load_essays,
    load_masked_tweets,
)
from benchmarks.harness import BenchmarkRunner, ResultRow, Trial, list_precisions
from benchmarks.stock.c2w2s4pt import StockC2W2S4PT
from benchmarks.stock.su4mlc import StockSU4MLC
from ray_persona.inference.predictor import DTYPES
from ray_persona.models.c2w2s4pt import C2W2S4PT
from ray_persona.models.network import FastPath, Network
from ray_persona.models.su4mlc import SU4MLC
from ray_persona.tasks import TASKS

SETTINGS_DIRECTORY = Path(__file__).parent.parent / "jobs" / "settings"
STOCK_BATCH_SIZE = 64
# The name, the loader, and the cost of a post relative to a tweet.
OTHER_TEXT_TYPES = (
    ("long posts", load_essays, 8),
    ("Chinese", load_chinese_posts, 4),
    ("no repeated words", generate_random_posts, 4),
)


@dataclass(frozen=True)
class NetworkCase:
    """A network and the stock implementations that it is compared with."""

    name: str
    network: C2W2S4PT | SU4MLC
    baselines: dict[str, Any]  # the first computes the same function as `network`
    post_count: int  # tweets that `network` scores in about a second

    def drop_inexact_baselines(self) -> NetworkCase:
        """Return a copy with only the baseline that computes the same function as `network`."""
        return replace(self, baselines=dict(list(self.baselines.items())[:1]))


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure both networks, at the papers' sizes and at the default sizes."""
    precisions = list_precisions()
    for build_case in (build_c2w2s4pt_case, build_su4mlc_case):
        paper, default = build_case(paper_size=True), build_case(paper_size=False)
        yield from measure_scoring(runner, paper, "tweets", load_masked_tweets, precisions, compare_peak=True)
        yield from measure_scoring(runner, default, "tweets", load_masked_tweets, precisions)
        paper, default = paper.drop_inexact_baselines(), default.drop_inexact_baselines()
        for text_type, load_posts, cost in OTHER_TEXT_TYPES:
            yield from measure_scoring(
                runner, paper, text_type, load_posts, precisions[:1], relative_cost=cost
            )
        for case in (paper, default):
            yield from measure_training(runner, case)


def build_c2w2s4pt_case(paper_size: bool) -> NetworkCase:
    """Build C2W2S4PT with 5 traits, and its baseline."""
    network = _build_network(C2W2S4PT, 5, paper_size, model_per_trait=False)
    baselines = {"stock PyTorch": StockC2W2S4PT(network)}
    return NetworkCase(_format_name(network, paper_size), network, baselines, 4096 if paper_size else 8192)


def build_su4mlc_case(paper_size: bool) -> NetworkCase:
    """Build SU4MLC with 28 labels, and its baselines."""
    # With random weights, a sequence decoder would not emit the end token.
    network = _build_network(SU4MLC, 28, paper_size, decode="threshold")
    baselines = {
        "stock PyTorch": StockSU4MLC(network),
        "stock PyTorch, LSTM over the padding (batch-dependent)": StockSU4MLC(network, pack_sequences=False),
    }
    return NetworkCase(_format_name(network, paper_size), network, baselines, 1024 if paper_size else 4096)


def measure_scoring(
    runner: BenchmarkRunner,
    case: NetworkCase,
    text_type: str,
    load_posts: PostLoader,
    precisions: list[str],
    relative_cost: int = 1,
    compare_peak: bool = False,
) -> Iterator[ResultRow]:
    """Compare each precision with each baseline and, with `compare_peak`, with the core's matmul peak."""
    post_count = runner.scale_size(case.post_count // relative_cost)
    trials = {
        precision: build_scoring_trial(case.network, precision, build_post_sampler(post_count, load_posts))
        for precision in precisions
    }
    # A sixteenth of the posts, rounded up to whole batches.
    stock_post_count = -(-post_count // (16 * STOCK_BATCH_SIZE)) * STOCK_BATCH_SIZE
    for name, stock in case.baselines.items():
        sample_posts = build_post_sampler(stock_post_count, load_posts)
        trials[name] = Trial(partial(_score_with_stock, stock.eval()), sample_posts)
    rates = runner.measure_rates(trials)
    for precision in precisions:
        workload = f"{case.name}, {text_type}, {precision}"
        yield from (ResultRow(workload, name, rates[precision], rates[name]) for name in case.baselines)
        if compare_peak:
            gops = rates[precision] * _count_flops_per_post(case.network, load_posts(post_count, 0)) / 1e9
            matmul_precision = "int8" if precision == "bf16" else precision
            baseline = f"the core's {matmul_precision} matrix-multiply peak"
            yield ResultRow(workload, baseline, gops, runner.measure_matmul_peak(matmul_precision), "GOP/s")


def measure_training(runner: BenchmarkRunner, case: NetworkCase, device: str = "cpu") -> Iterator[ResultRow]:
    """Compare training steps on the same length-sorted batches of tweets, with the same fused AdamW."""
    batch_size, target_count = case.network.settings.batch_size, len(case.network.task.targets)
    posts = sorted(load_masked_tweets(8 * batch_size).to_pylist(), key=len)
    batch_indices = (1, 5) if case.post_count < 4096 else (1, 3, 6)
    batches = [posts[index * batch_size : (index + 1) * batch_size] for index in batch_indices]
    labels = (torch.rand(batch_size, target_count) < 1.2 / target_count).float().to(device)

    def build_trial(model: Any, prepared_batches: list[Any], precision: str) -> Trial:
        model = copy.deepcopy(model).to(device).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def run_steps() -> int:
            for batch in prepared_batches:
                with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                    loss = model.compute_loss(batch, labels).mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            loss.item()  # synchronizes with the GPU
            return len(prepared_batches) * batch_size

        return Trial(run_steps)

    ((baseline, stock),) = case.baselines.items()
    items = [case.network.prepare(pa.array(batch)) for batch in batches]
    trials = {precision: build_trial(case.network, items, precision) for precision in list_precisions(device)}
    build_stock_trial = partial(build_trial, stock, list(map(stock.prepare, batches)))
    rates, stock_rates = runner.measure_training_rates(trials, build_stock_trial, device)
    for precision in trials:
        workload = f"{case.name}, a training step, {precision}{'' if device == 'cpu' else ' on the GPU'}"
        yield ResultRow(workload, baseline, rates[precision], stock_rates)


def build_scoring_trial(network: Network, precision: str, sample_posts: Callable[[], pa.Array]) -> Trial:
    """Build a trial of the fast path, which is rebuilt for each run so that its word cache is empty."""

    def prepare_inputs() -> tuple[FastPath, pa.Array]:
        return network.eval().fast_path(DTYPES[precision]), sample_posts()

    def score_posts(inputs: tuple[FastPath, pa.Array]) -> int:
        fast_path, posts = inputs
        return len(fast_path(posts).raw)

    return Trial(score_posts, prepare_inputs)


@torch.inference_mode()
def _score_with_stock(stock: Any, posts: pa.Array) -> int:
    texts = posts.to_pylist()
    for start in range(0, len(texts), STOCK_BATCH_SIZE):
        outputs = stock(*stock.prepare(texts[start : start + STOCK_BATCH_SIZE]))
        outputs[0].cpu()
    return len(texts)


def _build_network[T: (C2W2S4PT, SU4MLC)](
    network_class: type[T], target_count: int, paper_size: bool, **overrides: Any
) -> T:
    path = SETTINGS_DIRECTORY / f"{network_class.__name__.lower()}-paper.yaml"
    values = yaml.safe_load(path.read_text()) if paper_size else {}
    settings = network_class.settings_class.parse(values | overrides)
    terms = network_class.extract_terms(settings, load_masked_tweets(20_000, start=200_000))
    term_counts = Counter(terms.flatten().to_pylist())
    vocabulary = [term for term, count in term_counts.most_common() if count >= settings.min_writers]
    torch.manual_seed(0)
    task = TASKS[network_class.tasks[0]]([f"t{index}" for index in range(target_count)])
    return network_class(settings, task, vocabulary, None)


def _format_name(network: Network, paper_size: bool) -> str:
    return f"{type(network).__name__}, {'paper' if paper_size else 'default'} size"


def _count_flops_per_post(network: C2W2S4PT | SU4MLC, posts: pa.Array) -> float:
    """Count the matmul FLOPs of the fast path, in which C2W2S4PT encodes each distinct word once."""
    if isinstance(network, SU4MLC):
        token_flops = _count_flops(network.encoder) + _count_flops(network.convolutions)
        return token_flops * network.get_row_indices(posts)[1].mean() + _count_flops(network) - token_flops
    tower, tokens = network.towers[0], network.tokenize_posts(posts)
    assert network.alphabet is not None
    characters, _ = network.alphabet.encode_words(
        tokens.vocabulary.to_pylist(), network.settings.max_word_length
    )
    gru_flops = (
        len(characters) * _count_flops(tower.word_gru, "weight_hh")
        + len(tokens.ids) * _count_flops(tower.post_gru, "weight_hh")
        + len(tokens.vocabulary) * _count_flops(tower.post_gru, "weight_ih")
    )
    return gru_flops / len(posts) + _count_flops(tower.hidden)


def _count_flops(module: torch.nn.Module, name_filter: str = "weight") -> int:
    return sum(2 * weight.numel() for name, weight in module.named_parameters() if name_filter in name)
