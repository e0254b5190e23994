"""TrigNet against a direct implementation of the paper's equations."""

import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from benchmarks.stock.trignet import StockTrigNet
from ray_persona.errors import InputError
from ray_persona.models.lexicon import Lexicon
from ray_persona.models.trignet import TrigNet, TrigNetSettings
from ray_persona.models.trignet.graph import load_configured_lexicon
from ray_persona.tasks import TASKS
from tests import factories
from tests.models.gpu import needs_gpu

USERS = [
    ["I love my family", "we think about money and money", "", "zzqx", "my happiness is my church"],
    ["zzqx qqzz"],
    [""],
    ["they hate the rain", "they hate the rain", "work work work"],
]
VOCABULARY = ["zzqx", "money", "the", "rain"]
POST_STRATEGY = st.lists(
    st.sampled_from([*factories.WORDS[:30], "zzqx", "DON’T", ":)", "今"]), max_size=6
).map(" ".join)


def build_network(encoder, directory=None, vocabulary=(), **settings) -> TrigNet:
    torch.manual_seed(0)
    settings = TrigNetSettings.parse({"encoder": str(encoder), "heads": 2, **settings})
    network = TrigNet(settings, TASKS["types"](["a", "b"]), vocabulary, directory).eval()
    network.set_term_counts(range(len(vocabulary)), 99)
    return network


def score_users(network, users, dtype=torch.float32):
    return network.fast_path(dtype)(pa.array(users, pa.list_(pa.string()))).raw


def make_users(user_count, posts_per_user):
    posts = factories.make_posts_table(user_count, posts_per_user)["text"].to_pylist()
    return np.reshape(posts, (user_count, -1)).tolist()


def count_posts_with_word(posts, word):
    return sum(word in re.findall(r"\w+", post.lower()) for post in posts)


def apply_message_passing(flow, targets, sources, has_edge):
    """Compute the paper's MP(Q, S), one node and head at a time. Nodes are dicts of vectors."""
    updated = {}
    for i, target in targets.items():
        neighbors = [source for j, source in sources.items() if has_edge(i, j)]
        heads = []
        for k in range(flow.head_count):
            wq, ws, wv = (
                linear.weight.chunk(flow.head_count)[k] for linear in (flow.query, flow.source, flow.value)
            )
            logits = [flow.attention[:, k].flatten() @ torch.cat([wq @ target, ws @ s]) for s in neighbors]
            weights = [math.exp(logit if logit > 0 else 0.2 * logit) for logit in logits]
            messages = (
                weight / sum(weights) * (wv @ s) for weight, s in zip(weights, neighbors, strict=True)
            )
            heads.append(sum(messages, torch.zeros(len(wv))).tanh())
        updated[i] = target + torch.cat(heads)
    return updated


def compute_node_means(flow_outputs):
    return {key: sum(nodes[key] for nodes in flow_outputs) / len(flow_outputs) for key in flow_outputs[0]}


@torch.no_grad()
def compute_reference_output(network, encoder_directory, texts):
    settings, lookup = network.settings, network.lexicon.lookup
    bert = transformers.AutoModel.from_pretrained(encoder_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_directory)
    posts, terms = {}, network.vocabulary
    for index, text in enumerate(texts):
        layers = bert(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        pooled = [layer[0, 0] if settings.pooling == "cls" else layer[0].mean(0) for layer in layers[-3:]]
        layer_weights = network.layer_logits.softmax(0)
        mixed = sum(weight * vector for weight, vector in zip(layer_weights, pooled, strict=False))
        posts[index] = mixed if settings.layer_attention else pooled[-1]
    embeddings = bert.get_input_embeddings().weight
    node_words = {word for text in texts for word in text.lower().split() if lookup(word) or word in terms}
    words = {
        word: embeddings[tokenizer.encode(word, add_special_tokens=False)].mean(0) for word in node_words
    }
    categories = dict(enumerate(network.categories))

    def has_word(post, word):
        return word in texts[post].lower().split()

    for flow in network.flows:
        w1 = apply_message_passing(flow, words, posts, lambda word, post: has_word(post, word))
        p1 = apply_message_passing(flow, posts, w1, has_word)
        c1 = apply_message_passing(flow, categories, w1, lambda category, word: category in lookup(word))
        w2 = apply_message_passing(flow, w1, c1, lambda word, category: category in lookup(word))
        p2 = apply_message_passing(flow, posts, w2, has_word)
        posts = compute_node_means([p1] * settings.post_flow + [p2] * settings.category_flow)
        words = compute_node_means([w1] * settings.post_flow + [w2] * settings.category_flow)
        categories = c1
    tfidf = torch.zeros(len(terms))
    for index, term in enumerate(terms):  # `build_network` sets each term's user count to its index
        if post_count := sum(has_word(post, term) for post in posts):
            tfidf[index] = (1 + math.log(post_count)) * (1 + math.log(100 / (1 + index)))
    word_scores = tfidf / max(tfidf.norm(), 1e-9) @ network.word_scores.table[1:]
    return network.head(sum(posts.values()) / len(posts)) + word_scores


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": "cls"},
        {"pooling": "cls", "fine_tune": True, "layers": 2},
        {"post_flow": False, "layers": 2},
        {"category_flow": False, "layers": 2},
        {"layer_attention": False},
        {"without_categories": ["affect"]},
        {"shuffle_categories": True},
        {"vocabulary": VOCABULARY},
    ],
)
def test_forward_and_fast_path_match_reference(settings, tiny_encoder):
    network = build_network(tiny_encoder, probe_start=False, **settings)
    with torch.no_grad():
        network.layer_logits.normal_()
        network.categories.normal_()
        network.word_scores.table.normal_()
    expected = torch.stack([compute_reference_output(network, tiny_encoder, texts) for texts in USERS])
    torch.testing.assert_close(network(network.prepare(pa.array(USERS))), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(score_users(network, USERS), expected, atol=1e-4)


def test_benchmark_baseline_matches_model(tiny_encoder):
    network = build_network(tiny_encoder, vocabulary=VOCABULARY, probe_start=False)
    network.word_scores.table.data.normal_()
    stock, users = StockTrigNet(network).eval(), [USERS[0], USERS[3]]
    np.testing.assert_allclose(stock(*stock.prepare(users)).detach(), score_users(network, users), atol=1e-4)


@pytest.fixture(scope="module")
def node_limited_network(tiny_encoder):
    network = build_network(tiny_encoder, vocabulary=VOCABULARY, max_nodes=24)
    network.word_scores.table.data.normal_()
    return network


@given(st.lists(st.lists(POST_STRATEGY, min_size=1, max_size=10), min_size=1, max_size=6), st.randoms())
def test_score_is_independent_of_post_order_and_batch(node_limited_network, users, random):
    shuffled_posts = random.sample(users[-1], len(users[-1]))
    expected = score_users(node_limited_network, users)[-1:]
    np.testing.assert_allclose(score_users(node_limited_network, [shuffled_posts]), expected, atol=1e-5)


def test_max_nodes_keeps_words_by_post_frequency(tiny_encoder):
    network = build_network(tiny_encoder, max_nodes=15 + 2 + 2)  # categories, posts and words
    (user,) = network.prepare(pa.array([["we love you you you", "we hate"]]))
    assert list(map(network.tokenizer.id_to_token, user.graph.word_token_edges[1])) == ["hate", "we"]


def test_lexicon_ablations():
    bundled = Lexicon.load()
    reduced = load_configured_lexicon(TrigNetSettings(without_categories=["affect"]))
    for word in ("love", "happy", "we", "money"):
        names = {bundled.categories[index] for index in bundled.lookup(word)}
        assert {reduced.categories[index] for index in reduced.lookup(word)} == names - {"affect"}
    shuffled = load_configured_lexicon(TrigNetSettings(shuffle_categories=True))
    assert Counter(shuffled.terms.values()) == Counter(bundled.terms.values())
    assert np.mean([shuffled.terms[term] == entry for term, entry in bundled.terms.items()]) < 0.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"without_categories": ["afect"]}, "no category 'afect'"),
        ({"heads": 5}, "must divide"),
        ({"post_flow": False, "category_flow": False}, "no graph"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message, tiny_encoder):
    with pytest.raises(InputError, match=message):
        build_network(tiny_encoder, **settings)


def test_custom_dictionary_is_saved_with_license_warning(tiny_encoder, tmp_path):
    dictionary_file = tmp_path / "custom.dic"
    dictionary_file.write_text("%\n1\tkin\n2\tcash\n%\nfamily\t1\nmone*\t2\n")
    network = build_network(tiny_encoder, lexicon=str(dictionary_file))
    network.save_files(tmp_path)
    dictionary_file.unlink()
    loaded = build_network(tiny_encoder, tmp_path, lexicon=str(dictionary_file))
    np.testing.assert_array_equal(score_users(loaded, USERS), score_users(network, USERS))
    assert "licence forbids" in loaded.get_card_notes()[-1]
    assert "licence forbids" not in build_network(tiny_encoder).get_card_notes()[-1]


@pytest.mark.parametrize("fine_tune", [False, True])
def test_probe_start_matches_ridge_and_all_parameters_get_gradients(fine_tune, tiny_encoder):
    network = build_network(tiny_encoder, None, factories.WORDS, fine_tune=fine_tune, tune_embeddings=True)
    users, sample_weights = make_users(60, 2), 1 + np.arange(60) // 2 % 3 / 2
    labels = torch.tensor([[index % 2, math.nan] for index in range(60)])
    items = network.prepare(pa.array(users))
    network.initialize_from_examples(items, labels.numpy(), sample_weights)
    outputs = network.fast_path(torch.float32)(pa.array(users))
    counts = np.array([[count_posts_with_word(user, word) for word in factories.WORDS] for user in users])
    tfidf = normalize((1 + np.ma.log(counts)).filled(0) * network.word_scores.idf[1:].numpy())
    features = np.hstack(
        [x / (penalty * x.var(0).sum()) ** 0.5 for x, penalty in ((outputs.vectors, 3), (tfidf, 1.5))]
    )
    ridge = Ridge(alpha=1).fit(features, labels[:, 0], sample_weights)
    np.testing.assert_allclose(outputs.raw[:, 0], 4 * (ridge.predict(features) - 0.5), atol=1e-3)

    optimizer = torch.optim.Adam(network.train().get_parameter_groups(), 1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            batch = [*items, *network.prepare(pa.array(USERS))]
            network.compute_loss(batch, torch.cat([labels, labels[:4]])).sum().backward()
        optimizer.step()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in network.parameters())


def test_int8_is_close_to_fp32_and_independent_of_batch_and_threads(tiny_encoder, tmp_path):
    users, network = make_users(40, 5), build_network(tiny_encoder, int8=True)
    int8_scores = score_users(network, users, torch.bfloat16)
    assert np.corrcoef(int8_scores[:, 0], score_users(network, users)[:, 0])[0, 1] > 0.99
    assert abs(int8_scores - score_users(build_network(tiny_encoder), users, torch.bfloat16)).max() > 0
    network.save_files(tmp_path)
    loaded, thread_count = build_network(tiny_encoder, tmp_path, int8=True), torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        np.testing.assert_allclose(
            score_users(loaded, users[7:8], torch.bfloat16), int8_scores[7:8], atol=1e-6
        )
    finally:
        torch.set_num_threads(thread_count)


def test_paper_settings_are_valid():
    stored = yaml.safe_load((Path(__file__).parents[2] / "jobs/settings/trignet-paper.yaml").read_text())
    assert not TrigNetSettings.parse(stored).allows_int8
    assert TrigNetSettings().allows_int8


@needs_gpu
@pytest.mark.parametrize("fine_tune", [False, True])
def test_gpu_matches_cpu(fine_tune, tiny_encoder):
    network = build_network(tiny_encoder, fine_tune=fine_tune, mixed_precision=False)
    expected = score_users(network, USERS)
    network.cuda()
    np.testing.assert_allclose(score_users(network, USERS), expected, atol=1e-4)
    np.testing.assert_allclose(score_users(network, USERS, torch.bfloat16), expected, atol=0.03)
    outputs = network(network.prepare(pa.array(USERS)))
    np.testing.assert_allclose(outputs.detach().cpu(), expected, atol=1e-4)
    outputs.sum().backward()
    assert network.categories.grad.any()
