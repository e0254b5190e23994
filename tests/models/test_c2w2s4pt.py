"""C2W2S4PT against a float64 reference implementation."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from numpy.testing import assert_allclose

from benchmarks.stock.c2w2s4pt import StockC2W2S4PT
from ray_persona.models.c2w2s4pt import C2W2S4PT, C2W2S4PTSettings, inference
from ray_persona.models.c2w2s4pt.gru import InferenceGRU
from ray_persona.text.tokenization import split_words
from tests.models.gpu import needs_gpu
from tests.models.recurrent_helpers import (
    POSTS,
    compute_gru_final_state,
    forbid_cuda_sync,
    get_weights,
    make_network,
    run_forward,
)

SIZES = {"character_size": 4, "word_size": 7, "word_hidden": 5, "post_hidden": 6, "mlp_hidden": 8}
VARIANTS = [{}, {"reads": "characters"}, {"reads": "words"}, {"model_per_trait": True}, {"lowercase": True}]
parametrize_variants = pytest.mark.parametrize("settings", VARIANTS, ids=str)


def make_tiny_network(**settings):
    return make_network(C2W2S4PT, ["calm", "open", "kind"], **SIZES | settings)


def compute_reference(network, post):
    """Return the scores and the vector of `post`, from the paper's equations."""
    settings, scores, vectors = network.settings, [], []
    post = post.lower() if settings.lowercase else post
    words = [word for chunk in split_words(post.split()) for word in chunk] or ["\0"]
    for weights in map(get_weights, network.towers):

        def embed(term, table=weights["embedding"]):
            return table[network.vocabulary.index(term) + 1 if term in network.vocabulary else 0]

        def compose(name, inputs, weights=weights):
            forward_state = compute_gru_final_state(weights, name, "l0", inputs)
            return np.append(
                forward_state, compute_gru_final_state(weights, name, "l0_reverse", inputs[::-1])
            )

        if settings.reads == "both":
            inputs = [compose("word_gru", list(map(embed, word[:24]))) for word in words]
        else:
            inputs = list(map(embed, words if settings.reads == "words" else post + " "))
        vectors.append(compose("post_gru", inputs))
        hidden = np.maximum(weights["hidden.weight"] @ vectors[-1] + weights["hidden.bias"], 0)
        for trait, trait_hidden in enumerate(np.split(hidden, len(weights["output_bias"]))):
            scores.append(weights["output_weight"][trait] @ trait_hidden + weights["output_bias"][trait])
    return scores, np.concatenate(vectors)


@parametrize_variants
def test_forward_and_fast_path_match_reference(settings):
    network = make_tiny_network(**settings)
    scores, vectors = zip(*(compute_reference(network, post) for post in POSTS.to_pylist()), strict=True)
    assert np.std(scores, axis=0).max() > 0.04
    assert_allclose(run_forward(network, POSTS), scores, atol=1e-5)
    outputs = network.fast_path(torch.float32)(POSTS)
    assert_allclose(outputs.raw, scores, atol=1e-5)
    assert_allclose(outputs.vectors, vectors, atol=1e-5)
    assert_allclose(network.fast_path(torch.bfloat16)(POSTS).raw, scores, atol=0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_scores_are_independent_of_batch_and_cache(dtype, tolerance):
    network = make_tiny_network()
    batched, score = network.fast_path(dtype)(POSTS).raw, network.fast_path(dtype)
    unbatched = [score(POSTS[index : index + 1]).raw[0] for index in range(len(POSTS))]
    assert_allclose(unbatched, batched, atol=tolerance)
    assert_allclose(score(POSTS[::-1]).raw[::-1], batched, atol=tolerance)
    assert_allclose(run_forward(network, POSTS[3:9]), batched[3:9], atol=tolerance)


@pytest.mark.parametrize("capacity", [1, 30, 60])
def test_word_cache_is_bounded_and_thread_safe(monkeypatch, capacity):
    monkeypatch.setattr(inference, "CACHE_BYTES", capacity * 1024)
    network = make_tiny_network()
    score = network.fast_path(torch.float32)
    score.towers[0].post_gru.max_sequences = 2
    batches = [POSTS, *(POSTS[start : start + 3] for start in range(0, len(POSTS), 3))]
    with ThreadPoolExecutor(3) as pool:
        for posts, outputs in zip(batches, pool.map(score, batches), strict=True):
            assert_allclose(outputs.raw, run_forward(network, posts), atol=1e-5)
    assert (
        len(score.towers[0].cache.table) <= max(capacity, 40) < len(network.tokenize_posts(POSTS).vocabulary)
    )


def test_padded_gru_matches_forward(monkeypatch):
    monkeypatch.setattr(InferenceGRU, "_run_packed", InferenceGRU._run_padded)
    assert_allclose(
        make_tiny_network().fast_path(torch.float32)(POSTS).raw,
        run_forward(make_tiny_network(), POSTS),
        atol=1e-5,
    )


def test_fast_path_copies_weights():
    network = make_tiny_network()
    expected, score = run_forward(network, POSTS), network.fast_path(torch.float32)
    for weight in network.parameters():
        weight.data.zero_()
    assert_allclose(score(POSTS).raw, expected, atol=1e-5)


def test_long_words_are_truncated():
    raw = make_tiny_network().fast_path(torch.float32)(pa.array(["ab" * 12, "ab" * 500_000, "ab" * 11])).raw
    assert_allclose(raw[0], raw[1], atol=1e-6)
    assert abs(raw[0] - raw[2]).max() > 1e-5


def test_lowercase_ignores_case():
    posts = pa.array(["Good Morning", "good morning"])
    assert_allclose(*run_forward(make_tiny_network(lowercase=True), posts), atol=1e-6)
    assert not np.allclose(*run_forward(make_tiny_network(), posts), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "bf16"), [*((variant, False) for variant in VARIANTS), ({}, True)], ids=str
)
def test_training_reduces_loss(settings, bf16):
    network = make_tiny_network(**settings, dropout=0.05).train()
    items = network.prepare(pa.array(["good morning", "so sad", "", "a a a"]))
    labels = torch.tensor([[1, 0, 0], [-1, 0, 1], [0, 1, torch.nan], [0, -1, -1]])
    optimizer, losses = torch.optim.Adam(network.parameters(), 0.05), []
    for _ in range(40):
        with torch.autocast("cpu", enabled=bf16):
            losses.append(network.compute_loss(items, labels).mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5
    assert all(weight.grad.any() for weight in network.parameters())


def test_dropout_uses_global_seed():
    network, results = make_tiny_network().train(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(run_forward(network, POSTS).tolist())
    assert results[0] == results[1] != results[2]


def test_benchmark_baseline_matches_forward():
    network = make_tiny_network()
    stock = StockC2W2S4PT(network).eval()
    assert_allclose(stock(*stock.prepare(POSTS.to_pylist())).detach(), run_forward(network, POSTS), atol=1e-5)


def test_paper_settings_have_published_sizes():
    file = Path(__file__).parents[2] / "jobs/settings/c2w2s4pt-paper.yaml"
    settings = C2W2S4PTSettings.parse(yaml.safe_load(file.read_text()))
    assert (settings.character_size, settings.word_hidden, settings.post_hidden) == (50, 256, 256)


@needs_gpu
@parametrize_variants
def test_gpu_matches_cpu_and_trains_without_sync(settings):
    network = make_tiny_network(**settings)
    expected = run_forward(network, POSTS)
    network.cuda()
    assert_allclose(network.fast_path(torch.float32)(POSTS).raw, expected, atol=1e-4)
    assert_allclose(network.fast_path(torch.bfloat16)(POSTS).raw, expected, atol=0.02)
    labels = torch.zeros(len(POSTS), 3, device="cuda")
    with forbid_cuda_sync(), torch.autocast("cuda", torch.bfloat16):
        network.train().compute_loss(network.prepare(POSTS), labels).mean().backward()
