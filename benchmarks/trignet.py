"""TrigNet against stock `transformers` and ONNX Runtime: scoring from masked text, and a training step.

The encoders are pretrained. The graph's weights are random, which does not affect the cost.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.corpora import (
    PostLoader,
    build_post_sampler,
    generate_random_posts,
    load_chinese_posts,
    load_essays,
    load_masked_tweets,
)
from benchmarks.harness import BenchmarkRunner, ResultRow, Trial, list_precisions
from benchmarks.stock.onnx_runtime import ONNX_FILES, OnnxEncoder
from benchmarks.stock.trignet import StockTrigNet
from ray_persona.arrays import build_list_array
from ray_persona.inference.predictor import DTYPES
from ray_persona.models.config import STARTERS_DIRECTORY
from ray_persona.models.serialization import VOCABULARY_FILE
from ray_persona.models.trignet import TrigNet, TrigNetSettings
from ray_persona.tasks import TASKS

STOCK_NAME = "stock transformers"
BERT_BASE_SETTINGS = {"encoder": "google-bert/bert-base-uncased", "pooling": "cls"}
POSTS_PER_USER = 50
ONNX_BATCH_SIZES = (4, 32)


def run_benchmark(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Measure TrigNet on one core."""
    yield from measure_scoring(runner, "MiniLM-L6", {}, user_count=16)
    yield from measure_scoring(runner, "BERT-base", BERT_BASE_SETTINGS, user_count=3)
    yield from measure_other_text_types(runner)
    if find_spec("onnxruntime"):  # installed by the `bench` extra
        yield from compare_with_onnx(runner)
    yield from measure_training(runner, "cpu", user_count=1)


def measure_scoring(
    runner: BenchmarkRunner, encoder_name: str, settings: dict[str, Any], user_count: int
) -> Iterator[ResultRow]:
    """Compare each precision with stock `transformers` and with the core's matmul peak, on tweets."""
    network = build_network(**settings)
    stock = StockTrigNet(network).eval()
    sample = _load_users(1, 4)
    with torch.inference_mode():  # the comparison is valid only if both compute the same function
        expected = stock(*stock.prepare(sample.to_pylist()))
        np.testing.assert_allclose(network.fast_path(torch.float32)(sample).raw, expected, atol=1e-3)

    trials = {}
    for precision in list_precisions():
        sample_size = runner.scale_size(user_count // 3 if precision == "fp32" else user_count)
        trials[precision] = build_scoring_trial(network, precision, build_user_sampler(sample_size))
    stock_trial = Trial(partial(_score_with_stock, stock), build_user_sampler(1))
    rates = runner.measure_rates(trials | {STOCK_NAME: stock_trial})
    for precision in trials:
        matmul_precision = _get_matmul_precision(network, precision)
        workload = f"TrigNet, {encoder_name}, tweets, {matmul_precision}"
        gops = rates[precision] * _count_flops_per_post(network) / 1e9
        yield ResultRow(workload, STOCK_NAME, rates[precision], rates[STOCK_NAME])
        baseline = f"the core's {matmul_precision} matrix-multiply peak"
        yield ResultRow(workload, baseline, gops, runner.measure_matmul_peak(matmul_precision), "GOP/s")


def measure_other_text_types(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Compare with stock `transformers` on inputs that favour the fast path less than batched tweets."""
    network, precision = build_network(), list_precisions()[0]
    stock, posts_per_user = StockTrigNet(network).eval(), runner.scale_size(24)
    for text_type, load_posts, user_count in (
        ("long posts", load_essays, 4),
        ("Chinese", load_chinese_posts, 4),
        ("no repeated words", generate_random_posts, 4),
        ("one user per call", load_masked_tweets, 1),
    ):
        sample_users = build_user_sampler(user_count, posts_per_user, load_posts)
        trial = build_scoring_trial(network, precision, sample_users)
        stock_trial = Trial(
            partial(_score_with_stock, stock), build_user_sampler(1, posts_per_user, load_posts)
        )
        rates = runner.measure_rates({"product": trial, STOCK_NAME: stock_trial})
        workload = f"TrigNet, MiniLM-L6, {text_type}, {_get_matmul_precision(network, precision)}"
        yield ResultRow(workload, STOCK_NAME, rates["product"], rates[STOCK_NAME])


def compare_with_onnx(runner: BenchmarkRunner) -> Iterator[ResultRow]:
    """Compare the encoder with ONNX Runtime at its faster batch size.

    Each `r` is the correlation of the post vectors with those of fp32. The accuracy target is 0.999.
    """
    network, precision = build_network(layer_attention=False), list_precisions()[0]
    post_count = runner.scale_size(256)
    encode = network.build_inference_encoder(DTYPES[precision])
    encoders: dict[Any, Callable[[pa.Array], Any]] = {"product": lambda posts: encode(posts)[:, 0].numpy()}
    for onnx_precision in ONNX_FILES:
        onnx_encoder = OnnxEncoder(onnx_precision, network)
        for batch_size in ONNX_BATCH_SIZES:
            encoders[onnx_precision, batch_size] = partial(onnx_encoder, batch_size=batch_size)
    rates = runner.measure_rates(
        {
            key: Trial(lambda posts, key=key: len(encoders[key](posts)), build_post_sampler(post_count))
            for key in encoders
        }
    )
    sample = load_masked_tweets(64)
    fp32_vectors = network.build_inference_encoder(torch.float32)(sample)[:, 0].numpy()

    def format_correlation(key: Any) -> str:
        centered = (vectors - vectors.mean(0) for vectors in (encoders[key](sample), fp32_vectors))
        return f"r = {np.corrcoef(*map(np.ravel, centered))[0, 1]:.4f}"

    matmul_precision = _get_matmul_precision(network, precision)
    workload = f"TrigNet's encoder, MiniLM-L6, {matmul_precision} ({format_correlation('product')})"
    for onnx_precision in ONNX_FILES:
        keys: list[Any] = [(onnx_precision, batch_size) for batch_size in ONNX_BATCH_SIZES]
        best_key = max(keys, key=lambda key: np.median(rates[key]))
        baseline = f"ONNX Runtime, sorted, {onnx_precision} ({format_correlation(best_key)})"
        yield ResultRow(workload, baseline, rates["product"], rates[best_key])


def measure_training(runner: BenchmarkRunner, device: str, user_count: int) -> Iterator[ResultRow]:
    """Compare steps that fine-tune the whole encoder, on the same users and with the same fused AdamW."""
    examples = _load_users(user_count, runner.scale_size(POSTS_PER_USER))
    labels = torch.rand(user_count, 4, device=device).round()

    def build_trial(
        model: TrigNet | StockTrigNet, forward: Callable[[], torch.Tensor], precision: str
    ) -> Trial:
        optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)

        def run_step() -> int:
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                loss = model.task.compute_loss(forward(), labels).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()  # synchronizes with the GPU
            return len(examples.flatten())

        return Trial(run_step)

    network = build_network(fine_tune=True, tune_embeddings=True).to(device)
    stock = StockTrigNet(network).to(device)
    forward = partial(network, network.prepare(examples))
    stock_forward = partial(stock, *stock.prepare(examples.to_pylist()))
    trials = {precision: build_trial(network, forward, precision) for precision in list_precisions(device)}
    rates, stock_rates = runner.measure_training_rates(
        trials, partial(build_trial, stock, stock_forward), device
    )
    for precision in trials:
        workload = f"TrigNet, MiniLM-L6 fine-tuned, a training step on the {device}, {precision}"
        yield ResultRow(workload, STOCK_NAME, rates[precision], stock_rates)


def build_network(**settings: Any) -> TrigNet:
    """Build an untrained TrigNet with the vocabulary of the `mbti` starter."""
    torch.manual_seed(0)
    vocabulary = json.loads((STARTERS_DIRECTORY / "mbti" / VOCABULARY_FILE).read_bytes())
    network = TrigNet(
        TrigNetSettings(probe_start=False, **settings), TASKS["types"](list("abcd")), vocabulary, None
    )
    network.set_term_counts([1] * len(vocabulary), 1)
    return network.eval()


def build_user_sampler(
    user_count: int, posts_per_user: int = POSTS_PER_USER, load_posts: PostLoader = load_masked_tweets
) -> Callable[[], pa.Array]:
    """Build a `Trial.setup` that returns `user_count` lists of new posts on each call."""
    return build_post_sampler(
        user_count * posts_per_user,
        lambda _, start: _load_users(user_count, posts_per_user, start, load_posts),
    )


def build_scoring_trial(network: TrigNet, precision: str, sample_users: Callable[[], pa.Array]) -> Trial:
    """Build a trial of the fast path that counts posts."""
    fast_path = network.fast_path(DTYPES[precision])

    @torch.inference_mode()
    def score_users(examples: pa.Array) -> int:
        fast_path(examples)
        return len(examples.flatten())

    return Trial(score_users, sample_users)


@torch.inference_mode()
def _score_with_stock(stock: StockTrigNet, examples: pa.Array) -> int:
    for posts in examples.to_pylist():
        stock(*stock.prepare([posts]))
    return len(examples.flatten())


def _load_users(
    user_count: int, posts_per_user: int, start: int = 0, load_posts: PostLoader = load_masked_tweets
) -> pa.Array:
    posts = load_posts(user_count * posts_per_user, start)
    return build_list_array(posts, np.full(user_count, posts_per_user))


def _get_matmul_precision(network: TrigNet, precision: str) -> str:
    return "int8" if precision == "bf16" and network.settings.allows_int8 else precision


def _count_flops_per_post(network: TrigNet) -> float:
    """Count the encoder's dense FLOPs. With [CLS] pooling, the last layer runs only `qkv` on other tokens."""
    mean_tokens = np.mean([len(post) for post in network.tokenize_posts(load_masked_tweets(1000))])
    layers = network.encoder.layers
    layer_flops = sum(2 * weight.numel() for weight in layers[0].parameters() if weight.dim() == 2)
    skipped_flops = layer_flops - 2 * layers[0].qkv.weight.numel() if network.pooling.method == "cls" else 0
    return mean_tokens * len(layers) * layer_flops - (mean_tokens - 1) * skipped_flops
