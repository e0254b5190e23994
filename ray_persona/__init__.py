"""Per-post scores and per-user profiles from social-media corpora."""

from importlib import import_module
from typing import TYPE_CHECKING

from ray_persona.errors import InputError, require_supported_platform

__all__ = ["InputError", "compare", "crossval", "evaluate", "export", "load", "report", "score", "train"]

# Each function is imported on first use, so that `import ray_persona` loads neither torch nor Ray.
_MODULE_BY_FUNCTION = {
    "compare": "analysis.compare.api",
    "crossval": "training.api",
    "evaluate": "evaluation.api",
    "export": "analysis.export",
    "load": "inference.api",
    "report": "analysis.report",
    "score": "scoring.api",
    "train": "training.api",
}

if TYPE_CHECKING:
    from ray_persona.analysis.compare.api import compare
    from ray_persona.analysis.export import export
    from ray_persona.analysis.report import report
    from ray_persona.evaluation.api import evaluate
    from ray_persona.inference.api import load
    from ray_persona.scoring.api import score
    from ray_persona.training.api import crossval, train
else:
    # Hidden from type checkers, which would otherwise accept any attribute name.
    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_FUNCTION:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require_supported_platform()  # before the import, which needs POSIX-only modules
        return getattr(import_module(f"{__name__}.{_MODULE_BY_FUNCTION[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
