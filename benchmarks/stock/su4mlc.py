"""SU4MLC in stock PyTorch: padded batches, `nn.LSTM`, `nn.Conv1d` and masked attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ray_persona.models.su4mlc import SU4MLC
from ray_persona.text.tokenization import split_words

Memory = tuple[Tensor, Tensor, Tensor]  # word states, unit states and the attention mask
State = tuple[Tensor, Tensor]  # an LSTM's hidden and cell states


class StockAttention(nn.Module):
    """Attention from the decoder's states to a padded memory."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.query = nn.Linear(hidden, hidden)
        self.output = nn.Linear(2 * hidden, hidden)

    def forward(self, queries: Tensor, memory: Tensor, attention_mask: Tensor) -> Tensor:
        """Attend from `queries` [posts, steps, hidden] to `memory` [posts, tokens, hidden]."""
        scores = torch.bmm(self.query(queries), memory.transpose(1, 2))
        weights = scores.masked_fill(~attention_mask[:, None], -torch.inf).softmax(2)
        return functional.selu(self.output(torch.cat([queries, torch.bmm(weights, memory)], 2)))


class StockSU4MLC(nn.Module):
    """Computes the same function as `SU4MLC`, on padded batches."""

    def __init__(self, network: SU4MLC, pack_sequences: bool = True) -> None:
        """Copy the sizes and weights of `network`, which must have hybrid attention.

        Without `pack_sequences`, the LSTM also reads the padding. That is faster on a CPU, but makes a
        post's result depend on its batch.
        """
        super().__init__()
        self.settings, self.pack_sequences = network.settings, pack_sequences
        self.end_token = len(network.task.targets)  # also serves as the start token
        width, hidden = self.settings.embedding_size, self.settings.hidden_size
        layers = self.settings.layers
        self.term_indices = network.term_index.row_indices
        self.tokenizer = (
            None if network.word_piece_splitter is None else network.word_piece_splitter.tokenizer
        )
        self.embedding = nn.Embedding(len(self.term_indices) + 1, width)
        self.dropout = nn.Dropout(self.settings.dropout)
        self.encoder = nn.LSTM(
            width, hidden, layers, batch_first=True, dropout=self.dropout.p, bidirectional=True
        )
        self.convolutions = nn.ModuleList(
            nn.Conv1d(hidden, hidden, 3, padding=dilation, dilation=dilation)
            for dilation in self.settings.dilations
        )
        self.label_embedding = nn.Embedding(self.end_token + 1, width)
        self.decoder = nn.LSTM(width, hidden, layers, batch_first=True, dropout=self.dropout.p)
        self.unit_attention, self.word_attention = StockAttention(hidden), StockAttention(hidden)
        self.next_label = nn.Linear(hidden, self.end_token + 1)
        self.head = nn.Linear(network.head.in_features, self.end_token)
        if self.settings.word_scores:
            self.word_scores = nn.Parameter(torch.empty_like(network.word_scores))

        weights = network.state_dict()
        del weights["label_order"]
        weights["embedding"] = torch.cat([weights["embedding"], weights.pop("fixed_embedding")])
        for table in ("embedding", "label_embedding"):
            weights[f"{table}.weight"] = weights.pop(table)
        for name in (f"convolutions.{layer}.weight" for layer in range(len(self.convolutions))):
            weights[name] = weights[name].unflatten(1, (3, hidden)).transpose(1, 2)
        self.load_state_dict(weights)

    def prepare(self, posts: list[str]) -> tuple[Tensor, Tensor]:
        """Return the padded token ids [posts, tokens] and the post lengths."""
        id_lists = [
            [self.term_indices.get(word, 0) for word in self._tokenize_post(post.lower())] or [0]
            for post in posts
        ]
        max_length = max(map(len, id_lists))
        padded = [post + [0] * (max_length - len(post)) for post in id_lists]
        return torch.tensor(padded), torch.tensor([len(post) for post in id_lists])

    def _tokenize_post(self, post: str) -> list[str]:
        if self.tokenizer:
            return self.tokenizer.encode(post, add_special_tokens=False).tokens
        return [word for chunk in split_words(post.split()) for word in chunk]

    def encode(self, ids: Tensor, lengths: Tensor) -> tuple[Memory, State]:
        """Compute the attention memory and the decoder's initial state."""
        device = self.head.weight.device
        attention_mask = (torch.arange(ids.shape[1]) < lengths[:, None]).to(device)
        inputs = self.dropout(self.embedding(ids.to(device)))
        if self.pack_sequences:
            inputs = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
        states, (state, cell) = self.encoder(inputs)
        states = pad_packed_sequence(states, batch_first=True)[0] if self.pack_sequences else states
        words = torch.add(*states.chunk(2, 2))
        units = words.transpose(1, 2)
        for convolution in self.convolutions:
            units = functional.selu(convolution(units * attention_mask[:, None]))
        memory = words, units.transpose(1, 2), attention_mask
        return memory, (state[::2] + state[1::2], cell[::2] + cell[1::2])

    def decode(self, previous_labels: Tensor, state: State, memory: Memory) -> tuple[Tensor, State]:
        """Run the decoder and both attentions on `previous_labels` [posts, steps]."""
        words, units, attention_mask = memory
        states, state = self.decoder(self.label_embedding(previous_labels), state)
        unit_outputs = self.unit_attention(states, units, attention_mask)
        return unit_outputs + self.word_attention(unit_outputs, words, attention_mask), state

    def compute_logits(self, vectors: Tensor, memory: Memory, ids: Tensor) -> Tensor:
        """Compute the label logits [posts, labels] from the first decoder step."""
        words, _, attention_mask = memory
        if self.settings.pooled_head:
            vectors = torch.cat(
                [vectors, words.masked_fill(~attention_mask[..., None], -torch.inf).amax(1)], 1
            )
        if not self.settings.word_scores:
            return self.head(self.dropout(vectors))
        ids = ids.to(attention_mask.device).masked_fill(~attention_mask, -1).sort(1).values
        is_distinct = ids.diff(dim=1, prepend=ids.new_full((len(ids), 1), -1)) > 0
        scores = (functional.embedding(ids.clamp(min=0), self.word_scores) * is_distinct[..., None]).sum(1)
        return self.head(self.dropout(vectors)) + 10 * scores / is_distinct.sum(1, keepdim=True).sqrt()

    def forward(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        """Compute the label logits and, unless `decode` is "threshold", the greedily decoded labels."""
        memory, state = self.encode(ids, lengths)
        outputs, state = self.decode(
            ids.new_full((len(ids), 1), self.end_token).to(state[0].device), state, memory
        )
        logits = self.compute_logits(outputs[:, 0], memory, ids)
        if self.settings.decode == "threshold":
            return logits, None
        predicted_labels = outputs.new_zeros(len(ids), self.end_token + 1, dtype=torch.bool)
        for _ in range(self.settings.max_labels):
            step_logits = self.next_label(outputs[:, 0]).masked_fill(predicted_labels, -torch.inf)
            next_labels = step_logits.argmax(1, keepdim=True)
            predicted_labels.scatter_(
                1, next_labels.masked_fill(predicted_labels[:, -1:], self.end_token), True
            )
            if predicted_labels[:, -1].all():
                break
            outputs, state = self.decode(next_labels, state, memory)
        return logits, predicted_labels[:, :-1]

    def compute_loss(self, batch: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        """Compute each post's binary cross-entropy plus its weighted sequence loss."""
        memory, state = self.encode(*batch)
        sequences = [
            functional.pad(row.nonzero()[:, 0], (0, 1), value=self.end_token) for row in labels.cpu()
        ]
        target_ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
        target_ids = target_ids.to(labels.device)
        previous_labels = functional.pad(target_ids[:, :-1].clamp(min=0), (1, 0), value=self.end_token)
        outputs, _ = self.decode(previous_labels, state, memory)
        step_logits = self.next_label(self.dropout(outputs))
        step_losses = functional.cross_entropy(step_logits.transpose(1, 2), target_ids, reduction="none")
        logits = self.compute_logits(outputs[:, 0], memory, batch[0])
        label_losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return label_losses.sum(1) + self.settings.sequence_weight * step_losses.sum(1)
