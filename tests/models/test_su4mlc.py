"""SU4MLC against a float64 reference implementation."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from scipy.spatial.distance import pdist
from scipy.special import log_softmax, softmax
from tokenizers import Tokenizer

from benchmarks.stock.su4mlc import StockSU4MLC
from ray_persona.errors import InputError
from ray_persona.models import devices
from ray_persona.models.batching import iterate_token_batches
from ray_persona.models.serialization import load_model
from ray_persona.models.su4mlc import SU4MLC, SU4MLCSettings, word_pieces
from ray_persona.models.su4mlc.packed import PackedSeq2Seq
from ray_persona.text.tokenization import split_words
from tests.models.gpu import needs_gpu
from tests.models.recurrent_helpers import (
    POSTS,
    compute_lstm_step,
    forbid_cuda_sync,
    get_weights,
    make_network,
    run_forward,
)

LABELS = ["joy", "anger", "fear", "love"]
END_TOKEN = len(LABELS)
VARIANTS = [{"attention": name} for name in ("hybrid", "additive", "units", "words", "none")]
parametrize_variants = pytest.mark.parametrize(
    "settings",
    [*VARIANTS, {"pooled_head": False, "word_scores": False, "layers": 1, "dilations": [4]}],
    ids=str,
)


def make_tiny_network(**settings):
    return make_network(SU4MLC, LABELS, **{"embedding_size": 5, "hidden_size": 6} | settings)


def make_decoding_network(**settings):
    """Create a network whose decoded label sets vary by post, and include long and empty ones."""
    network = make_tiny_network(**settings)
    network.embedding.data *= 8
    network.next_label.weight.data *= 10
    outputs = np.array([Reference(network, post).compute_output([]) for post in POSTS.to_pylist()])
    network.next_label.bias.data = -network.next_label.weight.data @ torch.tensor(outputs).float().mean(0)
    return network


def selu(values):
    return 1.0507009873554805 * np.where(values > 0, values, 1.6732632423543772 * np.expm1(values))


class Reference:
    """The paper's equations for one post, one vector at a time in float64."""

    def __init__(self, network, post):
        self.settings, self.weights, self.initial_states = network.settings, get_weights(network), []
        words = [word for chunk in split_words(post.lower().split()) for word in chunk] or [None]
        rows = [network.vocabulary.index(word) + 1 if word in network.vocabulary else 0 for word in words]
        inputs, self.unique_rows = self.weights["embedding"][rows], list(set(rows))
        for layer in range(self.settings.layers):
            forward_states, forward_final = self.run_encoder(f"l{layer}", inputs)
            backward_states, backward_final = self.run_encoder(f"l{layer}_reverse", inputs[::-1])
            self.initial_states.append(forward_final + backward_final)
            inputs = np.hstack([forward_states, backward_states[::-1]])
        self.words = self.units = forward_states + backward_states[::-1]
        if self.settings.attention not in ("none", "words"):
            for layer, dilation in enumerate(self.settings.dilations):
                padded = np.pad(self.units, [(dilation, dilation), (0, 0)])
                windows = [padded[[i, i + dilation, i + 2 * dilation]].ravel() for i in range(len(words))]
                self.units = np.array([selu(self.apply_linear(f"convolutions.{layer}", x)) for x in windows])

    def run_encoder(self, suffix, inputs):
        state_and_cell, states = np.zeros((2, self.settings.hidden_size)), []
        for x in inputs:
            state_and_cell = np.array(compute_lstm_step(self.weights, "encoder", suffix, x, *state_and_cell))
            states.append(state_and_cell[0])
        return np.array(states), state_and_cell

    def apply_linear(self, name, x):
        return self.weights[f"{name}.weight"] @ x + self.weights[f"{name}.bias"]

    def attend(self, name, query):
        memory = self.words if name == "word" else self.units
        attention = softmax([row @ self.apply_linear(f"{name}_attention.query", query) for row in memory])
        return selu(self.apply_linear(f"{name}_attention.output", np.append(query, attention @ memory)))

    def compute_output(self, previous_labels):
        states = list(self.initial_states)
        for label in [END_TOKEN, *previous_labels]:
            state = self.weights["label_embedding"][label]
            for layer in range(len(states)):
                states[layer] = compute_lstm_step(self.weights, "decoder", f"l{layer}", state, *states[layer])
                state = states[layer][0]
        match self.settings.attention:
            case "none":
                return state
            case "words":
                return self.attend("word", state)
            case "units":
                return self.attend("unit", state)
            case "additive":
                return self.attend("unit", state) + self.attend("word", state)
        return self.attend("unit", state) + self.attend("word", self.attend("unit", state))

    def compute_vector(self):
        output = self.compute_output([])
        return np.append(output, self.words.max(0)) if self.settings.pooled_head else output

    def compute_logits(self):
        word_sum = self.weights["word_scores"][self.unique_rows].sum(0) if self.settings.word_scores else 0
        return self.apply_linear("head", self.compute_vector()) + 10 * word_sum / len(self.unique_rows) ** 0.5

    def compute_log_probs(self, previous_labels):
        return log_softmax(self.apply_linear("next_label", self.compute_output(previous_labels)))

    def compute_log_likelihood(self, labels):
        steps = enumerate([*labels, END_TOKEN])
        return sum(self.compute_log_probs(labels[:step])[label] for step, label in steps)

    def run_beam_search(self, width):
        beams = [(0, [])]
        for _ in range(END_TOKEN + 1):
            finished = [beam for beam in beams if END_TOKEN in beam[1]]
            extended = [
                (total + log_prob, [*labels, label])
                for total, labels in beams
                if END_TOKEN not in labels
                for label, log_prob in enumerate(self.compute_log_probs(labels))
                if label not in labels
            ]
            beams = sorted(finished + extended, reverse=True)[:width]
        return set(beams[0][1]) - {END_TOKEN}


def to_label_sets(predicted_labels):
    return [set(np.flatnonzero(row)) for row in predicted_labels]


@parametrize_variants
def test_forward_and_fast_path_match_reference(settings):
    network = make_tiny_network(**settings)
    references = [Reference(network, post) for post in POSTS.to_pylist()]
    expected = [reference.compute_logits() for reference in references]
    assert_allclose(run_forward(network, POSTS), expected, atol=1e-5)
    outputs = network.fast_path(torch.float32)(POSTS)
    assert_allclose(outputs.raw, expected, atol=1e-5)
    assert_allclose(outputs.vectors, [reference.compute_vector() for reference in references], atol=1e-5)
    assert outputs.predicted_labels is None
    assert_allclose(network.fast_path(torch.bfloat16)(POSTS).raw, expected, atol=0.05)


@parametrize_variants
def test_loss_orders_labels_by_frequency(settings):
    network = make_tiny_network(**settings, sequence_weight=0.3)
    network.set_label_counts(torch.tensor([5, 1, 9, 7]))
    posts, sequences = POSTS[4:8], [[2, 0, 1], [], [3], [2, 3, 0, 1]]
    labels = torch.tensor([[1, 1, 1, 0], [0, 0, 0, 0], [0.2, 0.5, 0, 0.9], [1, 1, 1, 1]])
    pairs = zip(posts.to_pylist(), sequences, strict=True)
    sequence_losses = [-Reference(network, post).compute_log_likelihood(sequence) for post, sequence in pairs]
    task_losses = network.task.compute_loss(torch.tensor(run_forward(network, posts)), labels)
    expected = task_losses + 0.3 * torch.tensor(sequence_losses)
    assert_allclose(network.compute_loss(network.prepare(posts), labels).detach(), expected, rtol=1e-5)


def test_missing_label_gets_no_gradient():
    network = make_tiny_network()
    labels = torch.tensor([[1, torch.nan, 0, 0], [torch.nan] * 4])
    losses = network.compute_loss(network.prepare(POSTS[7:9]), labels)
    losses.sum().backward()
    assert losses[0] > 0 == losses[1]
    for layer in (network.head, network.next_label):
        assert (layer.bias.grad[:END_TOKEN] != 0).tolist() == [True, False, True, True]


@pytest.mark.parametrize(("decode", "width"), [("greedy", 1), ("beam", 2), ("beam", 5)])
def test_decoding_matches_reference_search(decode, width):
    network = make_decoding_network(decode=decode, beam_size=max(width, 2))
    expected = [Reference(network, post).run_beam_search(width) for post in POSTS.to_pylist()]
    assert set() in expected
    assert len(set(map(frozenset, expected))) > 2
    assert to_label_sets(network.fast_path(torch.float32)(POSTS).predicted_labels) == expected


def test_wide_beam_matches_exhaustive_search():
    network, posts = make_decoding_network(decode="beam", beam_size=70, word_scores=False), POSTS[5:15]
    sequences = [s for count in range(END_TOKEN + 1) for s in itertools.permutations(range(END_TOKEN), count)]
    expected = [
        set(max(sequences, key=Reference(network, post).compute_log_likelihood)) for post in posts.to_pylist()
    ]
    assert any(expected)
    assert to_label_sets(network.fast_path(torch.float32)(posts).predicted_labels) == expected


@pytest.mark.parametrize("decode", ["greedy", "beam"])
@pytest.mark.parametrize(("max_labels", "expected"), [(2, 2), (24, END_TOKEN)])
def test_decoding_stops_without_end_token(decode, max_labels, expected):
    network = make_tiny_network(decode=decode, max_labels=max_labels, beam_size=2)
    network.next_label.bias.data[END_TOKEN] = -1000
    assert network.fast_path(torch.float32)(POSTS).predicted_labels.sum(1).tolist() == [expected] * len(POSTS)


@parametrize_variants
def test_packed_implementation_matches_padded(settings):
    network = make_decoding_network(**settings, decode="beam")
    token_ids, lengths = network.get_row_indices(POSTS)
    ((batch, token_ids),) = iterate_token_batches(token_ids, lengths, 1000, 1 << 20)
    with torch.no_grad():
        expected = network.score(token_ids, lengths[batch])
    actual = PackedSeq2Seq(network, torch.float32).score(token_ids, lengths[batch])
    torch.testing.assert_close(actual, expected)


def test_outputs_are_independent_of_batch():
    network = make_decoding_network(decode="beam")
    score = network.fast_path(torch.float32)
    expected = score(POSTS)
    assert_allclose(run_forward(network, POSTS[1:3]), expected.raw[1:3], atol=1e-5)
    for score.max_posts in (1, 7):
        actual = score(POSTS[::-1])
        assert_allclose(actual.raw[::-1], expected.raw, atol=1e-5)
        assert_array_equal(actual.predicted_labels[::-1], expected.predicted_labels)


def test_outputs_are_independent_of_chunk_size(monkeypatch):
    score = make_decoding_network(decode="greedy").fast_path(torch.float32)
    expected = score(POSTS)
    monkeypatch.setitem(devices.POSTS_PER_CHUNK, "cpu", 6)
    actual = score(POSTS)
    assert_allclose(actual.raw, expected.raw, atol=1e-5)
    assert_allclose(actual.vectors, expected.vectors, atol=1e-5)
    assert_array_equal(actual.predicted_labels, expected.predicted_labels)


def test_fast_path_copies_weights_with_and_without_onednn(monkeypatch):
    network = make_tiny_network()
    expected, with_onednn = run_forward(network, POSTS), network.fast_path(torch.float32)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    without_onednn = network.fast_path(torch.float32)
    for weight in network.parameters():
        weight.data.zero_()
    for score in (with_onednn, without_onednn):
        assert_allclose(score(POSTS).raw, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "bf16"), [*((variant, False) for variant in VARIANTS), ({}, True)], ids=str
)
def test_training_fits_label_sets_including_empty(settings, bf16):
    network = make_tiny_network(**settings, hidden_size=12, dropout=0.02, decode="greedy").train()
    posts = pa.array(["good morning", "so sad", "", "a"])
    labels = torch.tensor([[1, 0, 0, 1], [0, 1, 1, 1], [0, 0, 0, 0], [1.0, 0, 0, 0]])
    optimizer, items = torch.optim.Adam(network.parameters(), 0.02), network.prepare(posts)
    for _ in range(50):
        with torch.autocast("cpu", enabled=bf16):
            loss = network.compute_loss(items, labels).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    outputs = network.fast_path(torch.float32)(posts)
    assert_array_equal(outputs.predicted_labels, labels)
    assert_array_equal(outputs.raw > 0, labels)
    assert all(weight.grad.any() for weight in network.parameters())


def test_benchmark_baseline_matches_network():
    network = make_decoding_network(decode="greedy")
    stock, outputs = StockSU4MLC(network).eval(), network.fast_path(torch.float32)(POSTS)
    batch, labels = stock.prepare(POSTS.to_pylist()), (torch.rand(len(POSTS), END_TOKEN) < 0.4).float()
    logits, predicted_labels = stock(*batch)
    assert_allclose(logits.detach(), outputs.raw, atol=1e-5)
    assert_array_equal(predicted_labels, outputs.predicted_labels)
    torch.testing.assert_close(
        stock.compute_loss(batch, labels), network.compute_loss(network.prepare(POSTS), labels)
    )


def test_benchmark_baseline_matches_starter():
    network = load_model("emotion").network.eval()
    stock, posts = StockSU4MLC(network).eval(), ["Unbelievably grateful, thanks @ !", "zyzzyva’s 3rd #win"]
    outputs = network.fast_path(torch.float32)(pa.array(posts))
    assert_allclose(stock(*stock.prepare(posts))[0].detach(), outputs.raw, atol=1e-4)


def test_paper_settings_have_published_sizes():
    file = Path(__file__).parents[2] / "jobs/settings/su4mlc-paper.yaml"
    settings = SU4MLCSettings.parse(yaml.safe_load(file.read_text()))
    assert (settings.embedding_size, settings.hidden_size, settings.decode) == (512, 512, "beam")


def test_decoding_requires_sequence_weight():
    with pytest.raises(InputError, match="sequence_weight above 0"):
        SU4MLCSettings.parse({"decode": "beam", "sequence_weight": 0})


def test_word_pieces_match_tokenizer_with_small_cache(tiny_encoder, monkeypatch):
    monkeypatch.setattr(word_pieces, "_MAX_CACHED_CHUNKS", 5)
    tokenizer = Tokenizer.from_file(str(tiny_encoder / "tokenizer.json"))
    expected = [tokenizer.encode(post, add_special_tokens=False).tokens for post in POSTS.to_pylist()]
    settings = SU4MLCSettings(pretrained_embeddings=str(tiny_encoder))
    for _ in range(2):
        assert SU4MLC.extract_terms(settings, POSTS).to_pylist() == expected


def test_pretrained_embeddings_preserve_distance_ratios(tiny_encoder):
    settings = SU4MLCSettings(pretrained_embeddings=str(tiny_encoder), embedding_size=24)
    network = SU4MLC(settings, make_tiny_network().task, ["love", "##s"], None)
    assert len(network.embedding) == 3  # only these rows are trainable
    table = torch.cat([network.embedding.detach(), network.fixed_embedding]).numpy()
    terms = ["love", "##s", "hate", "coffee", "7", "!"]
    ids = Tokenizer.from_file(str(tiny_encoder / "tokenizer.json")).get_vocab()
    pretrained_table = load_file(tiny_encoder / "model.safetensors")["embeddings.word_embeddings.weight"]
    ratios = pdist(table[network.term_index.get_row_indices(terms)]) / pdist(
        pretrained_table[[ids[term] for term in terms]]
    )
    assert_allclose(ratios, ratios[0], rtol=1e-4)
    with pytest.raises(InputError, match="only 24 dimensions"):
        make_tiny_network(pretrained_embeddings=str(tiny_encoder), embedding_size=25)


def test_saved_model_loads_without_encoder(tiny_encoder, tmp_path):
    encoder = shutil.copytree(tiny_encoder, tmp_path / "encoder")
    network = make_tiny_network(pretrained_embeddings=str(encoder))
    network.save_files(tmp_path)
    shutil.rmtree(encoder)
    word_pieces.load_pretrained_splitter.cache_clear()
    loaded = SU4MLC(network.settings, network.task, network.vocabulary, tmp_path)
    loaded.load_state_dict(network.state_dict())
    assert_allclose(loaded.fast_path(torch.float32)(POSTS).raw, run_forward(network, POSTS), atol=1e-5)


@needs_gpu
@parametrize_variants
def test_gpu_matches_cpu_and_trains_without_sync(settings):
    network = make_decoding_network(**settings, decode="beam")
    expected = network.fast_path(torch.float32)(POSTS)
    actual = network.cuda().fast_path(torch.float32)(POSTS)
    assert_allclose(actual.raw, expected.raw, atol=1e-4)
    assert_array_equal(actual.predicted_labels, expected.predicted_labels)
    assert_allclose(network.fast_path(torch.bfloat16)(POSTS).raw, expected.raw, atol=0.05)
    labels = torch.ones(len(POSTS), END_TOKEN, device="cuda")
    with forbid_cuda_sync(), torch.autocast("cuda", torch.bfloat16):
        network.train().compute_loss(network.prepare(POSTS), labels).mean().backward()
