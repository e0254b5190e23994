"""Prints the evaluation results of `train`, `evaluate` and `crossval`."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ray_persona.text.escaping import escape_control_characters

_MAX_LISTED_TARGETS = 8  # a model with more targets gets only the overall metrics


def print_result(result: dict[str, Any], as_json: bool = False) -> None:
    """Print an evaluation result as a table with notes, or as JSON."""
    if as_json:
        print(json.dumps(result, indent=1))
        return
    model_name = escape_control_characters(result["model"])
    print(f"{model_name}: {result['cases']:,} cases from {result['people']:,} people or distinct posts")
    Console().print(_build_metrics_table(result))
    if 0 < len(matrix := result.get("confusion_matrix", {})) <= _MAX_LISTED_TARGETS:
        Console().print(_build_confusion_table(matrix))
    if result["task"] == "traits" and "r" in result["metrics"] and "rmse" not in result["metrics"]:
        print("The labels are on a different scale from the model's, so only r is reported.")
    if overlap := result.get("shared_with_training"):
        print(f"Shared with the training data: {overlap['people']:,} people and {overlap['texts']:,} texts.")


def _build_metrics_table(result: dict[str, Any]) -> Table:
    table = Table("Metric", "Result", "95% interval", "Trivial baseline", box=box.SIMPLE_HEAD, pad_edge=False)
    targets = result["targets"] if len(result["targets"]) <= _MAX_LISTED_TARGETS else {}
    for name, overall in result["metrics"].items():
        per_target = {f"  {target}": metrics[name] for target, metrics in targets.items() if name in metrics}
        for label, estimate in {name: overall, **per_target}.items():
            table.add_row(
                Text(escape_control_characters(label)),
                f"{estimate['value']:.3f}",
                f"{estimate['low']:.3f} to {estimate['high']:.3f}",
                f"{estimate['baseline']:.3f}",
            )
    return table


def _build_confusion_table(matrix: dict[str, dict[str, int]]) -> Table:
    table = Table("True class / predicted class", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in matrix:
        table.add_column(Text(escape_control_characters(name)), justify="right", overflow="fold")
    for name, counts in matrix.items():
        table.add_row(Text(escape_control_characters(name)), *(f"{count:,}" for count in counts.values()))
    return table
