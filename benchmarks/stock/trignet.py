"""TrigNet on stock `transformers`: posts padded to the longest, and attention over masked matrices."""

import copy
from collections import Counter

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer, logging

from benchmarks.corpora import build_post_sampler
from benchmarks.harness import Trial
from ray_persona.models.transformer.files import DEFAULT_ENCODER, locate_encoder
from ray_persona.models.trignet import TrigNet
from ray_persona.text.tokenization import split_words


class StockEncoder(nn.Module):
    """A pretrained `transformers` encoder with its tokenizer."""

    def __init__(self, name: str, max_tokens: int) -> None:
        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        directory = locate_encoder(name)
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.model = AutoModel.from_pretrained(directory, add_pooling_layer=False)
        self.max_tokens = max_tokens

    def prepare(self, posts: list[str]) -> dict[str, Tensor]:
        """Tokenize and pad a batch of posts."""
        options = {"padding": True, "truncation": True, "max_length": self.max_tokens}
        return self.tokenizer(posts, return_tensors="pt", **options).to(self.model.device)

    def forward(self, inputs: dict[str, Tensor], pooling: str, layer_count: int) -> Tensor:
        """Pool the last `layer_count` hidden states to [layers, posts, width]."""
        states = torch.stack(self.model(**inputs, output_hidden_states=True).hidden_states[-layer_count:])
        if pooling == "cls":
            return states[:, :, 0]
        mask = inputs["attention_mask"][..., None]
        return (states * mask).sum(2) / mask.sum(1)


def build_minilm_trial() -> Trial:
    """Build a trial of MiniLM-L6 on tweets in batches of 32: the cost of a fine-tuned transformer."""
    encoder = StockEncoder(DEFAULT_ENCODER, 256).eval()

    @torch.inference_mode()
    def encode_posts(posts: pa.Array) -> int:
        for start in range(0, len(posts), 32):
            encoder(encoder.prepare(posts[start : start + 32].to_pylist()), "mean", 1)
        return len(posts)

    return Trial(encode_posts, build_post_sampler(384))


class StockTrigNet(nn.Module):
    """Computes the same function as `network`, which must have one layer and no `probe_start`."""

    def __init__(self, network: TrigNet) -> None:
        super().__init__()
        self.settings, self.lexicon, self.task = network.settings, network.lexicon, network.task
        self.encoder = StockEncoder(self.settings.encoder, self.settings.max_tokens)
        flow = network.flows[0]
        self.query, self.source, self.value = (
            nn.Parameter(layer.weight.detach().clone()) for layer in (flow.query, flow.source, flow.value)
        )
        self.attention, self.layer_logits, self.categories, self.head = copy.deepcopy(
            (flow.attention, network.layer_logits, network.categories, network.head)
        )
        self.term_indices = network.graph_builder.vocabulary.row_indices
        self.word_scores = copy.deepcopy(network.word_scores)
        self.dropout = nn.Dropout(self.settings.dropout)

    def prepare(self, users: list[list[str]]) -> tuple[dict[str, Tensor], list[list[Tensor]]]:
        """Tokenize all posts as one batch, and build each user's graph."""
        inputs = self.encoder.prepare([post for posts in users for post in posts])
        return inputs, list(map(self._build_graph, users))

    def _build_graph(self, posts: list[str]) -> list[Tensor]:
        """Return the word nodes' piece ids, piece mask, post and category adjacency, and term ids."""
        chunks = (post.lower().replace("’", "'").split() for post in posts)
        post_words = [{word for words in split_words(post) for word in words} for post in chunks]
        counts = Counter(word for words in post_words for word in words)
        word_categories = {
            word: indices
            for word in counts
            if (indices := self.lexicon.lookup(word)) or word in self.term_indices
        }
        max_words = self.settings.max_nodes - len(posts) - len(self.categories)
        words = sorted(word_categories, key=lambda word: (-counts[word], word))[:max_words] or [""]
        pieces = self.encoder.tokenizer(words, add_special_tokens=False, padding=True)
        post_adjacency = [[word in post for post in post_words] for word in words]
        category_adjacency = [
            [index in word_categories.get(word, ()) for index in range(len(self.categories))]
            for word in words
        ]
        term_ids = [self.term_indices.get(word, 0) for word in words]
        fields = pieces["input_ids"], pieces["attention_mask"], post_adjacency, category_adjacency, term_ids
        return [torch.tensor(field, device=self.categories.device).long() for field in fields]

    def forward(self, inputs: dict[str, Tensor], graphs: list[list[Tensor]]) -> Tensor:
        """Compute the logits [users, targets]."""
        layers = self.encoder(inputs, self.settings.pooling, len(self.layer_logits))
        post_vectors = self.dropout((layers * self.layer_logits.softmax(0)[:, None, None]).sum(0))
        user_vectors, word_logits = [], []
        for posts, graph in zip(
            post_vectors.split([graph[2].shape[1] for graph in graphs]), graphs, strict=True
        ):
            piece_ids, piece_mask, post_adjacency, category_adjacency, term_ids = graph
            embeddings = self.encoder.model.get_input_embeddings()(piece_ids) * piece_mask[..., None]
            words = self.dropout(embeddings.sum(1) / piece_mask.sum(1, keepdim=True).clamp(min=1))
            words = self._attend(words, posts, post_adjacency)
            categories = self._attend(self.dropout(self.categories), words, category_adjacency.T)
            updated_words = self._attend(words, categories, category_adjacency)
            post_flow = self._attend(posts, words, post_adjacency.T)
            category_flow = self._attend(posts, updated_words, post_adjacency.T)
            user_vectors.append((post_flow + category_flow).mean(0) / 2)
            frequencies = (1 + post_adjacency.sum(1).clamp(min=1).log()).to(embeddings.dtype)
            tf_idf = frequencies * self.word_scores.idf[term_ids]
            word_logits.append(functional.normalize(tf_idf, dim=0) @ self.word_scores.table[term_ids])
        return self.head(self.dropout(torch.stack(user_vectors))) + torch.stack(word_logits)

    def _attend(self, targets: Tensor, sources: Tensor, adjacency: Tensor) -> Tensor:
        queries, keys, values = (
            functional.linear(nodes, weight).unflatten(1, (self.settings.heads, -1)).transpose(0, 1)
            for nodes, weight in ((targets, self.query), (sources, self.source), (sources, self.value))
        )
        logits = queries @ self.attention[0, ..., None] + (keys @ self.attention[1, ..., None]).mT
        weights = functional.leaky_relu(logits, 0.2).masked_fill(adjacency == 0, -1e4).softmax(2) * adjacency
        return targets + (weights @ values).tanh().transpose(0, 1).flatten(1)
