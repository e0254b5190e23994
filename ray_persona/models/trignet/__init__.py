"""TrigNet (Yang et al., ACL 2021): a user's posts, words and word categories as one graph."""

from ray_persona.models.trignet.config import TrigNetSettings
from ray_persona.models.trignet.model import TrigNet

__all__ = ["TrigNet", "TrigNetSettings"]
