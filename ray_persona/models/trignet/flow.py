"""The flow graph attention network. The five message passes of a layer share one set of weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.models.layers.linear import Linear
from ray_persona.models.trignet.graph import Edges, GraphBatch

_NEGATIVE_SLOPE = 0.2

Messages = tuple[Tensor, Tensor]  # the sources' attention logits [heads, sources] and values [sources, width]


class FlowLayer(nn.Module):
    """Graph attention along post-word-post and post-word-category-word-post. Nodes are [nodes, width]."""

    def __init__(self, width: int, head_count: int, *, post_flow: bool, category_flow: bool) -> None:
        super().__init__()
        self.head_count = head_count
        self.post_flow = post_flow
        self.category_flow = category_flow
        self.query = nn.Linear(width, width, bias=False)
        self.source = nn.Linear(width, width, bias=False)
        self.value = Linear(width, width, bias=False)
        # The paper's attention vector w_k, split into its target half and its source half.
        self.attention = nn.Parameter(torch.empty(2, head_count, width // head_count))
        nn.init.normal_(self.attention, std=(2 * width // head_count) ** -0.5)

    def forward(
        self, posts: Tensor, words: Tensor, categories: Tensor, batch: GraphBatch, *, is_last: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated posts, words and categories. With `is_last`, only the posts are valid."""
        # w . [Wq q ; Ws s] = (w Wq) . q + (w Ws) . s needs a scalar per node and head, not a vector per edge.
        target_weight, source_weight = (
            torch.einsum("hd,hdw->hw", half, linear.weight.unflatten(0, (self.head_count, -1)))
            for half, linear in zip(self.attention, (self.query, self.source), strict=True)
        )

        def compute_messages(sources: Tensor) -> Messages:
            return source_weight @ sources.T, self.value(sources) if len(sources) else sources

        def update_nodes(targets: Tensor, messages: Messages, edges: Edges) -> Tensor:
            aggregated = _aggregate_messages(target_weight @ targets.T, *messages, edges)
            # targets + tanh(aggregated), through the sigmoid, because torch's tanh is slow on CPUs.
            return (targets - 1).add_((2 * aggregated).sigmoid_(), alpha=2)

        words = update_nodes(words, compute_messages(posts), batch.words_from_posts)
        word_messages = compute_messages(words)
        flow_outputs = []
        if self.post_flow:
            flow_outputs.append((update_nodes(posts, word_messages, batch.posts_from_words), words))
        if self.category_flow:
            categories = update_nodes(categories, word_messages, batch.categories_from_words)
            flow_words = update_nodes(words, compute_messages(categories), batch.words_from_categories)
            flow_posts = update_nodes(posts, compute_messages(flow_words), batch.posts_from_words)
            flow_outputs.append((flow_posts, flow_words))
        (posts, words), *other_outputs = flow_outputs
        for flow_posts, flow_words in other_outputs:
            posts = (posts + flow_posts) / 2
            words = words if is_last else (words + flow_words) / 2
        return posts, words, categories


def _aggregate_messages(target_logits: Tensor, source_logits: Tensor, values: Tensor, edges: Edges) -> Tensor:
    """Return each target's attention-weighted sum of its sources' values, or zero if it has no source."""
    head_count, target_count = target_logits.shape
    targets, sources = edges.targets.expand(head_count, -1), edges.sources.expand(head_count, -1)
    logits = target_logits.gather(1, targets) + source_logits.gather(1, sources)
    logits = functional.leaky_relu(logits, _NEGATIVE_SLOPE)

    # The softmax over each target's edges.
    maxima = torch.full_like(target_logits, -torch.inf).scatter_reduce_(1, targets, logits.detach(), "amax")
    weights = (logits - maxima.gather(1, targets)).exp()
    weights = weights / torch.zeros_like(target_logits).scatter_add(1, targets, weights).gather(1, targets)

    head_indices = torch.arange(head_count, device=values.device)[:, None]
    sums = functional.embedding_bag(
        (edges.sources * head_count + head_indices).flatten(),
        values.view(-1, values.shape[1] // head_count),
        (edges.offsets + head_indices * len(edges.sources)).flatten(),
        mode="sum",
        per_sample_weights=weights.flatten(),
    )
    return sums.view(head_count, target_count, sums.shape[1]).transpose(0, 1).flatten(1)
