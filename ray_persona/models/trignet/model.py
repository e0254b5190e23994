"""The TrigNet network."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.errors import InputError
from ray_persona.models.devices import to_device
from ray_persona.models.layers.dropout import Dropout
from ray_persona.models.lexicon import Lexicon
from ray_persona.models.network import FastPath, Outputs
from ray_persona.models.transformer.network import EncoderNetwork
from ray_persona.models.transformer.pooling import Pooling
from ray_persona.models.transformer.stored_names import register_stored_names
from ray_persona.models.trignet.config import TrigNetSettings
from ray_persona.models.trignet.flow import FlowLayer
from ray_persona.models.trignet.graph import (
    Edges,
    GraphBatch,
    GraphBuilder,
    UserGraph,
    load_configured_lexicon,
    tokenize_words,
)
from ray_persona.models.trignet.readout import WordScores, fit_linear_probe
from ray_persona.models.vocabulary import Vocabulary, compute_idf
from ray_persona.tasks import Task

_USERS_PER_CHUNK = 256  # whose graphs are built together
_USERS_PER_GRAPH_BATCH = {"cpu": 4, "cuda": 256}  # small on a CPU, so that the node vectors fit its cache
_WORD_STANDARDIZER_USERS = 256  # whose words it is fitted on
_LAST_LAYER_LOGIT = 2.0  # a sentence encoder is trained for pooling of its last layer
_STORED_NAMES = {
    "post_standardizer": "standard_posts",
    "word_standardizer": "standard_words",
    "word_projection": "widen_words",
}


@dataclass(frozen=True)
class PreparedUser:
    """One training example."""

    graph: UserGraph
    posts: np.ndarray  # a frozen encoder's vectors [posts, layers, width], else each post's token ids


class Standardizer(nn.Module):
    """Centres vectors per feature, and divides each by one standard deviation for all its features.

    An encoder's vectors have a large common component, and their scale differs between encoders.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(*shape[:-1], 1))
        register_stored_names(self, {"std": "spread"})

    def fit(self, vectors: Tensor) -> None:
        """Estimate `mean` and `std` from `vectors` [samples, *shape], if there are at least two."""
        if len(vectors) > 1:
            self.mean.copy_(vectors.mean(0))
            std = vectors.var(0).mean(-1, keepdim=True).sqrt()
            self.std.copy_(std.where(std > 1e-4, 1))

    def forward(self, vectors: Tensor) -> Tensor:
        """Standardize `vectors` [samples, *shape]."""
        return (vectors - self.mean).div_(self.std)


class TrigNet(EncoderNetwork):
    """Graph attention over each user's posts, words and lexicon categories.

    Post vectors [posts, layers, width] -> nodes [nodes, width] -> user vectors [users, width] -> outputs
    [users, targets].
    """

    settings_class = TrigNetSettings
    tasks = ("types",)

    def __init__(
        self, settings: TrigNetSettings, task: Task, vocabulary: Sequence[str], directory: Path | None
    ) -> None:
        super().__init__(
            settings,
            task,
            vocabulary,
            directory,
            fine_tune=settings.fine_tune,
            pooling=Pooling(settings.pooling, 3 if settings.layer_attention else 1),
            int8=settings.allows_int8,
        )
        width, embedding_width = self.encoder.width, self.encoder.word_table.shape[1]
        if width % settings.heads:
            divisors = ", ".join(str(count) for count in range(1, 17) if not width % count)
            raise InputError(
                f"heads={settings.heads} must divide the encoder's width, {width}. Use one of {divisors}."
            )
        self.lexicon = (
            load_configured_lexicon(settings) if directory is None else Lexicon.from_directory(directory)
        )
        terms = Vocabulary(vocabulary)
        self.graph_builder = GraphBuilder(self.lexicon, terms, self.tokenizer, settings.max_nodes)

        self.layer_logits = nn.Parameter(torch.zeros(self.pooling.layer_count))
        self.categories = nn.Parameter(torch.randn(len(self.lexicon.categories), embedding_width) * 0.02)
        self.post_standardizer = Standardizer(self.pooling.layer_count, width)
        self.word_standardizer = Standardizer(embedding_width)
        # The embeddings of ALBERT and ELECTRA are narrower than their layers.
        self.word_projection = (
            nn.Identity() if embedding_width == width else nn.Linear(embedding_width, width)
        )
        self.flows = nn.ModuleList(
            FlowLayer(
                width, settings.heads, post_flow=settings.post_flow, category_flow=settings.category_flow
            )
            for _ in range(settings.layers)
        )
        self.dropout = Dropout(settings.dropout)
        self.head = nn.Linear(width, len(task.targets))  # a two-way softmax is the sigmoid of one logit
        self.word_scores = WordScores(terms.size, len(task.targets))
        register_stored_names(self, _STORED_NAMES)

    @classmethod
    def extract_terms(cls, settings: TrigNetSettings, posts: pa.Array) -> pa.ListArray | None:
        """List the words of each post, or return None without `word_scores`."""
        return tokenize_words(posts).to_lists() if settings.word_scores else None

    def set_term_counts(self, user_counts: Sequence[int], total_users: int) -> None:
        """Set each term's inverse document frequency, with users as the documents."""
        self.word_scores.idf[1:] = compute_idf(user_counts, total_users)

    def prepare(self, examples: pa.Array) -> Sequence[PreparedUser]:
        """Build each user's graph, and encode the posts or, when fine-tuning, tokenize them."""
        users: list[PreparedUser] = []
        for chunk in _split_users(examples):
            if self.fine_tune:
                posts = np.fromiter(self.tokenize_posts(chunk.flatten()), object)
            else:
                posts = self.encode_frozen(chunk.flatten()).numpy()
            graphs = self._build_graphs(chunk)
            ends = np.cumsum([graph.post_count for graph in graphs])
            users += map(PreparedUser, graphs, np.split(posts, ends[:-1]), strict=True)
        return users

    def forward(self, items: Sequence[PreparedUser]) -> Tensor:
        """Compute the outputs of prepared users. Only the encoder runs in mixed precision."""
        posts = np.concatenate([user.posts for user in items])
        post_vectors = self.encode_tokens(list(posts)) if self.fine_tune else to_device(posts, self.device)
        with torch.autocast(self.device.type, enabled=False):
            graphs = [user.graph for user in items]
            user_vectors = self._compute_user_vectors(graphs, post_vectors)
            return self.head(self.dropout(user_vectors)) + self.word_scores(graphs)

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Build a scorer. The encoder dominates the cost, so the graph layers run as in training, in fp32."""
        encode = self.build_inference_encoder(dtype)

        @torch.no_grad()
        def score_users(examples: pa.Array) -> Outputs:
            chunks, outputs, user_vectors = _split_users(examples), [], []
            encoded_chunks = encode(examples.flatten()).split([len(chunk.flatten()) for chunk in chunks])
            for chunk, post_vectors in zip(chunks, encoded_chunks, strict=True):
                graphs = self._build_graphs(chunk)
                user_vectors.append(self._compute_user_vectors(graphs, post_vectors))
                outputs.append(self.head(user_vectors[-1]) + self.word_scores(graphs))
            return Outputs(torch.cat(outputs).cpu().numpy(), torch.cat(user_vectors).cpu().numpy())

        return score_users

    @torch.no_grad()
    def initialize_from_examples(
        self, items: Sequence[PreparedUser], labels: np.ndarray, weights: np.ndarray
    ) -> None:
        """Initialize as a ridge regression on each user's mean post vector and words, if `probe_start`."""
        if not self.settings.probe_start:
            return
        graphs, posts = [user.graph for user in items], np.concatenate([user.posts for user in items])
        if self.fine_tune:
            post_vectors = self._build_token_encoder(self._get_training_dtype())(list(posts))
        else:
            post_vectors = to_device(posts, self.device)
        self.post_standardizer.fit(functional.normalize(post_vectors, dim=2))
        self.word_standardizer.fit(self._embed_words(self._collate_graphs(graphs[:_WORD_STANDARDIZER_USERS])))
        self.layer_logits[-1] = _LAST_LAYER_LOGIT
        self.categories.add_(self.word_standardizer.mean)
        for flow in self.flows.children():  # with zero values, a flow layer is the identity
            flow.get_parameter("value.weight").zero_()
        nodes_per_user = self._embed_posts(post_vectors).split([graph.post_count for graph in graphs])
        user_vectors = torch.stack([nodes.sum(0) / max(len(nodes), 1) for nodes in nodes_per_user])
        fit_linear_probe(self.head, self.word_scores, user_vectors.cpu().numpy(), graphs, labels, weights)

    def save_files(self, directory: Path) -> None:
        """Write the encoder's files and the lexicon."""
        super().save_files(directory)
        self.lexicon.save(directory)

    def get_card_notes(self) -> list[str]:
        """Add a licence warning to the encoder's note if the lexicon is the user's own dictionary."""
        notes = super().get_card_notes()
        if self.lexicon.licensed:
            notes.append(
                "This directory holds a copy of the dictionary that it was trained with. If that is LIWC, "
                "its licence forbids redistributing the directory."
            )
        return notes

    def _build_graphs(self, users: pa.Array) -> list[UserGraph]:
        post_counts = pc.list_value_length(users).to_numpy()
        return self.graph_builder.build_graphs(self.truncate_posts(users.flatten()), post_counts)

    def _collate_graphs(self, graphs: Sequence[UserGraph]) -> GraphBatch:
        return GraphBatch(graphs, len(self.categories), self.device)

    def _embed_posts(self, post_vectors: Tensor) -> Tensor:
        """Mix the encoder's layers into the initial post nodes."""
        if self.settings.probe_start:  # very short posts have the largest norms and the least information
            post_vectors = functional.normalize(post_vectors, dim=2)
        return (self.post_standardizer(post_vectors) * self.layer_logits.softmax(0)[:, None]).sum(1)

    def _embed_words(self, batch: GraphBatch) -> Tensor:
        return _pool_sources(self.encoder.word_table, batch.words_from_tokens)

    def _compute_user_vectors(self, graphs: Sequence[UserGraph], post_vectors: Tensor) -> Tensor:
        batch_size = _USERS_PER_GRAPH_BATCH[self.device.type]
        batches = [graphs[start : start + batch_size] for start in range(0, len(graphs), batch_size)]
        vectors_per_batch = post_vectors.split(
            [sum(graph.post_count for graph in batch) for batch in batches]
        )
        return torch.cat(
            [
                self._apply_flows(self._collate_graphs(batch), vectors)
                for batch, vectors in zip(batches, vectors_per_batch, strict=True)
            ]
        )

    def _apply_flows(self, batch: GraphBatch, post_vectors: Tensor) -> Tensor:
        """Run the flow layers, and return the mean of each user's post nodes."""
        posts = self.dropout(self._embed_posts(post_vectors))
        words, categories = (
            self.dropout(self.word_projection(self.word_standardizer(embeddings)))
            for embeddings in (self._embed_words(batch), self.categories.repeat(batch.user_count, 1))
        )
        for flow in self.flows:
            posts, words, categories = flow(posts, words, categories, batch, is_last=flow is self.flows[-1])
        return _pool_sources(posts, batch.users_from_posts)


def _split_users(users: pa.Array) -> list[pa.Array]:
    return [users.slice(start, _USERS_PER_CHUNK) for start in range(0, len(users), _USERS_PER_CHUNK)]


def _pool_sources(vectors: Tensor, edges: Edges) -> Tensor:
    """Return the mean of each target's source vectors."""
    return functional.embedding_bag(edges.sources, vectors, edges.offsets, mode="mean")
