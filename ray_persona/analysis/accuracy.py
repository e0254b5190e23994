"""A model's recorded evaluation results, and their description in the report and the methods paragraph."""

import math
from dataclasses import dataclass
from typing import Any

# By task: the key of the overall metric, the key of the per-target metric, and their display names.
_PRIMARY_METRICS = {"traits": "r", "types": "auc", "labels": "micro_f1", "classes": "macro_f1"}
_TARGET_METRICS = {"traits": "r", "types": "auc", "labels": "macro_f1", "classes": "macro_f1"}
_PRIMARY_METRIC_NAMES = {"traits": "r", "types": "AUC", "labels": "micro-F1", "classes": "macro-F1"}
_TARGET_METRIC_NAMES = {"traits": "r", "types": "AUC", "labels": "F1", "classes": "F1"}
_WEIGHTED_PREFIX = "mix_weighted_"  # of a metric with the types in their proportions before sampling


@dataclass(frozen=True)
class AccuracyResult:
    """A model's evaluation on one dataset. Each metric has `value`, `low`, `high` and `baseline`."""

    dataset_name: str
    task: str
    result: dict[str, Any]  # as returned by `evaluate`
    is_dev: bool = False

    @property
    def metric_name(self) -> str:
        """Return the display name of `primary_metric`."""
        return _PRIMARY_METRIC_NAMES[self.task]

    @property
    def target_metric_name(self) -> str:
        """Return the display name of the result of `get_target_metric`."""
        return _TARGET_METRIC_NAMES[self.task]

    @property
    def primary_metric(self) -> dict[str, float]:
        """Return the task's metric over all targets."""
        metrics, name = self.result["metrics"], _PRIMARY_METRICS[self.task]
        return metrics.get(_WEIGHTED_PREFIX + name) or metrics[name]

    def get_target_metric(self, target: str) -> dict[str, float] | None:
        """Return the task's metric for `target`, or None if it was not evaluated."""
        metrics, name = self.result["targets"].get(target, {}), _TARGET_METRICS[self.task]
        return metrics.get(_WEIGHTED_PREFIX + name) or metrics.get(name)

    def format_result(self) -> str:
        """Format the primary metric with its interval, baseline and dataset."""
        metric, dataset = self.primary_metric, "its dev data" if self.is_dev else self.dataset_name
        baseline = f"{metric['baseline']:z.2f} for guessing"
        return f"{self.metric_name} = {_format_metric(metric)} against {baseline} on {dataset}"

    def describe_result(self) -> str:
        """Describe the result and its caveats in non-technical sentences."""
        metric = self.primary_metric
        describe_task = {
            "traits": self._describe_traits,
            "types": self._describe_types,
            "labels": self._describe_labels,
            "classes": self._describe_classes,
        }[self.task]
        sentences = [describe_task()]
        if metric["high"] < metric["baseline"]:
            sentences.append("On these data it does worse than a guess made without reading the text.")
        elif metric["low"] <= metric["baseline"]:
            sentences.append("This test does not show that it beats a guess made without reading the text.")
        if self.is_dev:
            sentences.append("These data were also used to select the model, so the figure is optimistic.")
        if any((self.result.get("shared_with_training") or {}).values()):
            sentences.append("Some of these people or texts were also in its training data.")
        return " ".join(sentences)

    def _describe_traits(self) -> str:
        r = self.primary_metric["value"]
        concordance = 0.5 + math.asin(max(min(r, 1), -1)) / math.pi  # exact for a bivariate normal
        return (
            f"Over {self.result['people']:,} people, its scores correlate with their known ones at "
            f"r = {_format_metric(self.primary_metric)}. Given two people, it puts them in the right order "
            f"about {concordance:.0%} of the time; a coin gets 50%."
        )

    def _describe_types(self) -> str:
        description = (
            f"Over {self.result['people']:,} people, its AUC is {_format_metric(self.primary_metric)}. "
            "Given one person from each side of a dimension, it tells which is which "
            f"{self.primary_metric['value']:.0%} of the time; a coin gets 50%."
        )
        if (unweighted := self.result["metrics"]["auc"]) is not self.primary_metric:
            description += (
                " That is with the types mixed as in the population. "
                f"With the mix of these data, it gets {unweighted['value']:.0%}."
            )
        return description

    def _describe_labels(self) -> str:
        metrics = self.result["metrics"]
        return (
            f"Over {self.result['cases']:,} posts, {metrics['precision']['value']:.0%} of the labels "
            f"that it gave were right, and it found {metrics['recall']['value']:.0%} of the true ones. "
            f"Its micro-F1 is {_format_metric(self.primary_metric)}; always giving the labels that are "
            f"commonest in these data gets {self.primary_metric['baseline']:.2f}."
        )

    def _describe_classes(self) -> str:
        accuracy = self.result["metrics"]["accuracy"]
        return (
            f"Over {self.result['cases']:,} posts, it gave the right class to {accuracy['value']:.0%}; "
            f"always giving the commonest class gets {accuracy['baseline']:.0%}. "
            f"Its macro-F1 is {_format_metric(self.primary_metric)}."
        )


def list_accuracy_results(model_record: dict[str, Any]) -> list[AccuracyResult]:
    """List the test results in a model's entry in run.json, or its dev result if it has none.

    A result against a teacher's scores measures agreement and not accuracy, so it is omitted.
    """
    metrics, task = model_record["metrics"] or {}, model_record["task"]
    results = [AccuracyResult(name, task, result) for name, result in metrics.get("tests", {}).items()]
    if not results and metrics.get("dev"):
        results = [AccuracyResult("Dev data", task, metrics["dev"], is_dev=True)]
    return [
        accuracy
        for accuracy in results
        if _PRIMARY_METRICS[task] in accuracy.result["metrics"]
        and accuracy.result.get("reference") != "teacher"
    ]


def describe_missing_accuracy(model_record: dict[str, Any]) -> str:
    """Explain in a clause why a model has no result in `list_accuracy_results`."""
    if model_record["architecture"] == "dictionary":
        return "it counts words and has no recorded accuracy"
    if model_record["architecture"] == "transformers":
        return "its accuracy is not recorded here, but its model card may give it"
    return "its accuracy has not been measured against labelled data"


def _format_metric(metric: dict[str, float]) -> str:
    return f"{metric['value']:z.2f} (95% interval {metric['low']:z.2f} to {metric['high']:z.2f})"
