"""Factories for synthetic posts and tiny untrained models."""

import string
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

TRAITS = ["extraversion", "stability", "agreeableness", "conscientiousness", "openness"]
DIMENSIONS = ["introversion", "intuition", "thinking", "perceiving"]
EMOTIONS = ["joy", "anger", "sadness", "neutral"]
WORDS = (  # noqa: SIM905
    "i you we they the a and but because with about today tomorrow really never always think know feel love "
    "hate hope want need see hear make work play read cook walk friend family home garden music coffee money "
    "school book game rain morning night happy sad angry tired good bad new old quiet loud is was have this "
    "that my"
).split()


def make_posts_table(users=12, posts_each=15, seed=0):
    """Generate posts from a separate word distribution for each user."""
    rng = np.random.default_rng(seed)
    rows = []
    for user_index in range(users):
        word_probabilities = rng.dirichlet(np.full(len(WORDS), 2.0))
        for post_index in range(posts_each):
            text = " ".join(rng.choice(WORDS, rng.integers(4, 18), p=word_probabilities))
            rows.append(
                {
                    "user_id": f"user{user_index}",
                    "post_id": f"{user_index}-{post_index}",
                    "created_at": datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=int(rng.integers(4000))),
                    "text": text.capitalize() + rng.choice([".", "!", "?", " :)"]),
                }
            )
    return pa.Table.from_pylist(rows)


def save_tiny_encoder(directory):
    """Save a randomly initialized 3-layer BERT and its tokenizer."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *WORDS]
    pieces = list(dict.fromkeys(pieces + [f"##{letter}" for letter in letters]))
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(pieces), initializer_range=0.2, **sizes)).save_pretrained(directory)
    BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}).save_pretrained(directory)
    return directory


def get_tiny_settings(architecture, encoder=None):
    """Return the settings of a tiny network of `architecture`."""
    return {
        "c2w2s4pt": {"character_size": 8, "word_hidden": 8, "post_hidden": 8, "mlp_hidden": 8},
        "su4mlc": {"embedding_size": 16, "hidden_size": 16},
        "trignet": {"encoder": str(encoder)},
        "encoder": {"encoder": str(encoder)},
        "ngram": {},
    }[architecture]


def save_tiny_model(directory, name, architecture, task, targets, encoder=None):
    """Save an untrained model directory."""
    import torch

    from ray_persona.models.architectures import get_network_class
    from ray_persona.models.config import Calibration, ModelConfig, TextSummary, TraitEstimator
    from ray_persona.models.serialization import Model, save_model
    from ray_persona.tasks import TASKS

    network_class, target_count = get_network_class(architecture), len(targets)
    settings = network_class.settings_class.parse(get_tiny_settings(architecture, encoder))
    terms = network_class.extract_terms(settings, pa.array([*WORDS, string.ascii_uppercase + ".!?"]))
    torch.manual_seed(0)
    network = network_class(
        settings, TASKS[task](targets), terms.flatten().unique().to_pylist() if terms else [], None
    )
    network.set_term_counts([3] * len(network.vocabulary), 12)
    with torch.no_grad():  # zero-initialized layers would give every input the same score
        for weight in network.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.1)
    estimator = TraitEstimator(truth_mean=0.1, score_mean=0, slope=0.8, half_trust_posts=12)
    estimates = [estimator] * target_count if task == "traits" else None
    config = ModelConfig(
        name=name,
        architecture=architecture,
        task=task,
        targets=targets,
        settings=settings.model_dump(mode="json"),
        calibration=Calibration(scale=[1] * target_count, shift=[0] * target_count, estimates=estimates),
        label_means=[0.3] * target_count,
        label_deviations=[0.5] * target_count,
        languages=["en"],
        training_text=TextSummary(
            posts=180, users=12, mean_words=11, word_shares=dict.fromkeys(WORDS, 0.015)
        ),
    )
    save_model(Model(config, network), directory)
    return directory
