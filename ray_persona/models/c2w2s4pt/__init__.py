"""C2W2S4PT (Liu, Perez and Nowson, EACL 2017): traits from a post, composed from characters and words."""

from ray_persona.models.c2w2s4pt.config import C2W2S4PTSettings
from ray_persona.models.c2w2s4pt.model import C2W2S4PT

__all__ = ["C2W2S4PT", "C2W2S4PTSettings"]
