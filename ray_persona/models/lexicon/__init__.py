"""Words and their psycholinguistic categories, for TrigNet's graph and for scoring with a dictionary."""

from ray_persona.models.lexicon.lexicon import Lexicon

__all__ = ["Lexicon"]
