"""Translation between module attribute names and the tensor keys that model files and checkpoints store."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn


def register_stored_names(module: nn.Module, stored_names: Mapping[str, str]) -> None:
    """Make `state_dict` write, and `load_state_dict` read, `stored_names[attribute]` for each attribute.

    `named_parameters` keeps the attribute names. Optimizer state is stored by parameter index, so it
    depends only on the order in which the parameters are registered.
    """
    attribute_names = {stored_name: attribute for attribute, stored_name in stored_names.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, stored_names))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attribute_names))


def _rename_keys(
    new_names: Mapping[str, str], module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Rename, in place, the key component that follows `prefix`."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        name, separator, suffix = key.removeprefix(prefix).partition(".")
        if name in new_names:
            state_dict[prefix + new_names[name] + separator + suffix] = state_dict.pop(key)
