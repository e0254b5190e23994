"""The score columns of a finished run."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow.parquet as pq

from ray_persona.profiles.groups import get_score_bounds
from ray_persona.profiles.run import FinishedRun


@dataclass(frozen=True)
class ScoreColumn:
    """One score column of one model."""

    name: str
    model: str
    bounds: tuple[float, float] = field(default=(-np.inf, np.inf), compare=False)

    @property
    def target(self) -> str:
        """Return the column name without the model prefix."""
        return self.name.removeprefix(f"{self.model}_")


def list_score_columns(run: FinishedRun, *, per_user: bool | None = None) -> list[ScoreColumn]:
    """List the score columns of the models whose `per_user` matches, or of all models if it is None."""
    return [
        ScoreColumn(column, model_name, get_score_bounds(model_record["task"]))
        for model_name, model_record in run.record["models"].items()
        if per_user in (None, model_record["per_user"])
        for column in model_record["columns"]
    ]


def read_column_names(run: FinishedRun, table: str) -> list[str]:
    """Read the column names of `table`. One that the run did not write has none."""
    files = run.list_files(table)
    return files[0].read_with(pq.read_schema).names if files else []
