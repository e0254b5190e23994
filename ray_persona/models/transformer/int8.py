"""Int8 inference of a BERT layer on a CPU, and the calibration of its activation ranges."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ray_persona.models.kernels.encoder import add_and_normalize, apply_gelu, apply_smoothing
from ray_persona.models.layers.projection import ArrayProjection
from ray_persona.models.transformer.attention import PackedAttention
from ray_persona.models.transformer.bert import LAYER_STORED_NAMES, Bert, BertLayer
from ray_persona.models.transformer.pooling import TokenizedPosts

# By linear layer name, [2, input channels]: each channel's mean, and its maximum deviation from the mean.
ActivationRanges = dict[str, Tensor]

# Invented posts in many styles, on which the activation ranges are measured.
CALIBRATION_POSTS = (
    "",
    "^",
    "@ lol :) :D <3",
    "WHY is the train late AGAIN?!?! #mondays",
    "I don't really know what I feel about it, to be honest... maybe we're both just tired.",
    "Thank you all so much! My sister's wedding was beautiful, and I cried the whole time ❤️",
    "The committee votes on the $4.2 billion budget at 10:30 a.m. on March 3, 2021. Watch live: ^",
    "If the premise is false, then the argument (however elegant) proves nothing; that's basic logic.",
    "ugh i hate this stupid game, third loss in a row n my mouse broke",
    'She said, "Come home for dinner," so he drove north through the rain - eight hours, no music.',
    "Doctors warn that flu, asthma and diabetes cases are rising in rural schools & hospitals.",
    "Anyone got a good recipe for lentil soup / fresh bread? Asking for a friend",
    "We pray for the families of those who died, and honour the soldiers who served our country.",
    "Fixed the bug: x = parse(file[0]) returned 100% nulls on Linux * sigh *",
    "No sé qué pasó ayer, pero mañana será mejor. Très bien, danke schön!",
    "今天天气很好。 Привет, как дела?",
)
# SmoothQuant's alpha. At 1 all channels get the same range, and low-range channels' weights lose precision.
_MIGRATION_STRENGTH = 0.6


def measure_activation_ranges(bert: Bert, posts: TokenizedPosts) -> ActivationRanges:
    """Measure the input of each linear layer of `bert` over the tokens of `posts`."""
    token_ids = nn.utils.rnn.pad_sequence(
        [torch.from_numpy(post) for post in posts], batch_first=True, padding_value=-1
    ).to(bert.word_table.device)
    attention_mask = token_ids >= 0
    ranges = {}

    def record_range(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        activations = inputs[0][attention_mask]
        means = activations.mean(0)
        ranges[name] = torch.stack([means, (activations - means).abs().amax(0)]).cpu()

    hooks = [
        module.register_forward_pre_hook(partial(record_range, name))
        for name, module in bert.named_modules()
        if isinstance(module, nn.Linear)
    ]
    was_training = bert.training
    with torch.no_grad():
        bert.eval()(token_ids.clamp(min=0), attention_mask)
    bert.train(was_training)
    for hook in hooks:
        hook.remove()
    return ranges


def save_activation_ranges(ranges: ActivationRanges, file: Path) -> None:
    """Write `ranges` under the stored names of the linear layers."""
    file.write_bytes(save(_rename_layers(ranges, LAYER_STORED_NAMES)))


def load_activation_ranges(file: Path) -> ActivationRanges:
    """Read a file that `save_activation_ranges` wrote."""
    attribute_names = {stored_name: attribute for attribute, stored_name in LAYER_STORED_NAMES.items()}
    return _rename_layers(load_file(file), attribute_names)


def _rename_layers(ranges: ActivationRanges, new_names: Mapping[str, str]) -> ActivationRanges:
    return {".".join(new_names.get(name, name) for name in key.split(".")): ranges[key] for key in ranges}


class SmoothQuantLinear:
    """An int8 linear layer with SmoothQuant (Xiao et al., 2023), on float32 arrays [tokens, channels].

    A few outlier channels would dominate the quantization range. So each input channel is centred and scaled
    before the matmul, and the inverse transform is folded into the weight and bias.
    """

    def __init__(self, weight: Tensor, bias: Tensor, channel_ranges: Tensor) -> None:
        # fp64 makes the quantized weights independent of the machine's summation order.
        weight = weight.detach().double()
        means, half_widths = channel_ranges.double()
        half_widths = half_widths.clamp(min=half_widths.median().clamp(min=1e-6))
        max_weights = weight.abs().amax(0).clamp(min=1e-6)
        scales = half_widths**_MIGRATION_STRENGTH / max_weights ** (1 - _MIGRATION_STRENGTH)
        self.means, self.inverse_scales = means.float().numpy(), (1 / scales).float().numpy()
        self.projection = ArrayProjection(
            (weight * scales).float(), (bias + weight @ means).float(), torch.int8
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        smoothed = np.empty_like(inputs)
        apply_smoothing(inputs, self.means, self.inverse_scales, smoothed)
        return self.projection(smoothed)


class Int8BertLayer:
    """A copy of a `BertLayer` for packed states [tokens, width]. Matmuls are int8; the rest is fp32."""

    def __init__(self, layer: BertLayer, ranges: ActivationRanges, layer_name: str) -> None:
        def quantize_linear(name: str) -> SmoothQuantLinear:
            linear = getattr(layer, name)
            return SmoothQuantLinear(linear.weight, linear.bias, ranges[f"{layer_name}.{name}"])

        self.qkv = SmoothQuantLinear(*layer.compute_scaled_qkv(), ranges[f"{layer_name}.qkv"])
        self.attention_output = quantize_linear("attention_output")
        self.intermediate = quantize_linear("intermediate")
        self.output = quantize_linear("output")
        self.attention_norm = _copy_norm_parameters(layer.attention_norm)
        self.output_norm = _copy_norm_parameters(layer.output_norm)

    def __call__(self, states: Tensor, attention: PackedAttention, cls_rows: Tensor | None) -> Tensor:
        """Apply the layer. With `cls_rows`, the row of each post's first token, compute only those rows."""
        context = attention(torch.from_numpy(self.qkv(states.numpy())), cls_only=cls_rows is not None)
        residual = states if cls_rows is None else states[cls_rows]
        attended = self.attention_output(context.numpy())
        add_and_normalize(attended, residual.numpy(), *self.attention_norm)
        intermediate = self.intermediate(attended)
        apply_gelu(intermediate, self.output.means, self.output.inverse_scales)  # fused with the smoothing
        output = self.output.projection(intermediate)
        add_and_normalize(output, attended, *self.output_norm)
        return torch.from_numpy(output)


def _copy_norm_parameters(norm: nn.LayerNorm) -> tuple[np.ndarray, np.ndarray, float]:
    return norm.weight.detach().numpy().copy(), norm.bias.detach().numpy().copy(), float(norm.eps)
