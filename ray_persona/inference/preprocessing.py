"""The internal columns that inference adds to cleaned posts.

_masked        the text that trained models read, and that the language filter and the samples use
_placeholders  the text that external models read; present only if there is such a model
_script        the index of its main script, for the language filter
_odd           whether the post is in the odd half of split-half reliability
_sample_key    its position in the per-user sample order
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import get_column
from ray_persona.models.config import ModelConfig, TextForm
from ray_persona.text.languages import detect_scripts
from ray_persona.text.normalization import mask_texts
from ray_persona.text.placeholders import insert_placeholders, replace_masks
from ray_persona.text.sampling import compute_sample_keys

_ODD_HEX_DIGITS = "13579bdf"


def preprocess_posts(posts: pa.Table, configs: Sequence[ModelConfig] = ()) -> pa.Table:
    """Append the internal columns that the models `configs` need to `posts`."""
    columns = build_model_columns(get_column(posts, "text"), configs)
    columns["_odd"] = pc.is_in(pc.utf8_slice_codeunits(posts["text_hash"], -1), pa.array(_ODD_HEX_DIGITS))
    columns["_sample_key"] = pa.array(compute_sample_keys(columns["_masked"]))
    return pa.table([*posts.columns, *columns.values()], [*posts.column_names, *columns])


def build_model_columns(cleaned: pa.Array, configs: Sequence[ModelConfig]) -> dict[str, pa.Array]:
    """Return the `_masked` and `_script` columns of cleaned texts, and `_placeholders` if it is read."""
    columns = build_filter_columns(mask_texts(cleaned))
    if any(config.text_form == "placeholders" for config in configs):
        columns["_placeholders"] = insert_placeholders(cleaned)
    return columns


def build_filter_columns(masked: pa.Array) -> dict[str, pa.Array]:
    """Return the `_masked` and `_script` columns of texts that are already masked."""
    return {"_masked": masked, "_script": pa.array(detect_scripts(masked))}


def format_model_texts(cleaned: pa.Array, text_form: TextForm) -> pa.Array:
    """Convert cleaned texts to the inputs of a model that reads `text_form`."""
    return mask_texts(cleaned) if text_form == "masked" else insert_placeholders(cleaned)


def convert_masked_texts(masked: pa.Array, text_form: TextForm) -> pa.Array:
    """Approximate `format_model_texts` from texts that are already masked."""
    return masked if text_form == "masked" else replace_masks(masked)
