"""SU4MLC (Lin et al., EMNLP 2018): multi-label classification with attention to words and semantic units."""

from ray_persona.models.su4mlc.config import SU4MLCSettings
from ray_persona.models.su4mlc.model import SU4MLC

__all__ = ["SU4MLC", "SU4MLCSettings"]
