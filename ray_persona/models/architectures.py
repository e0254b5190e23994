"""The registry of architectures. Each is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

from ray_persona.errors import InputError

if TYPE_CHECKING:
    from ray_persona.models.network import Network

# The name of a module in `ray_persona.models` -> the name of its `Network` subclass.
ARCHITECTURES = {
    "c2w2s4pt": "C2W2S4PT",
    "trignet": "TrigNet",
    "su4mlc": "SU4MLC",
    "ngram": "NGram",
    "encoder": "Encoder",
}


def get_network_class(architecture: str) -> type[Network]:
    """Import and return the `Network` subclass that is registered as `architecture`."""
    if architecture not in ARCHITECTURES:
        raise InputError(f"Unknown architecture {architecture!r}. Use one of {', '.join(ARCHITECTURES)}.")
    return getattr(import_module(f"ray_persona.models.{architecture}"), ARCHITECTURES[architecture])
