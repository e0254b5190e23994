"""The `report` command: a self-contained HTML page about a finished run."""

from ray_persona.analysis.report.page import report

__all__ = ["report"]
