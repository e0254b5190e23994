"""Writes a model directory's `metrics.json`, and renders the model card and learning curve from it."""

import io
import json
import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ray_persona.evaluation.markdown import (
    escape_outside_code_spans,
    escape_paragraphs,
    escape_text,
    format_command,
)
from ray_persona.models.config import ModelConfig, read_config
from ray_persona.storage.location import Location

FORMAT_VERSION = 1
METRICS_FILE, CARD_FILE, CURVE_FILE = "metrics.json", "README.md", "learning-curve.svg"
MAX_CONFUSION_CLASSES = 20  # a larger confusion matrix is only in `metrics.json`


def write_card(directory: Location, config: ModelConfig, record: dict[str, Any]) -> None:
    """Write `record` as `metrics.json` in `directory`, with the model card and the learning curve."""
    record = {"format_version": FORMAT_VERSION, "tests": {}, "by_posts": {}, **record}
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(
        text=escape_text, paragraphs=escape_paragraphs, note=escape_outside_code_spans, command=format_command
    )
    environment.globals.update(curve_file=CURVE_FILE, max_confusion_classes=MAX_CONFUSION_CLASSES)
    task, template = config.make_task(), environment.get_template("card.md.jinja")
    card = template.render(config=config, task=task, front_matter=_build_front_matter(config), **record)
    (directory / METRICS_FILE).write_bytes(json.dumps(record, indent=1).encode())
    (directory / CARD_FILE).write_bytes(card.encode())
    (directory / CURVE_FILE).write_bytes(_plot_learning_curve(record["history"], task.primary_metric))


def read_metrics_file(directory: Location) -> dict[str, Any]:
    """Read the `metrics.json` of a model directory."""
    return json.loads((directory / METRICS_FILE).read_bytes())


def record_test_result(
    directory: Location, name: str, result: dict[str, Any], posts_per_user: int | None
) -> None:
    """Add an `evaluate` result to the card as `name`. The caller holds the lock of `directory`."""
    record = read_metrics_file(directory)
    if posts_per_user:
        record.setdefault("by_posts", {}).setdefault(name, {})[str(posts_per_user)] = result["metrics"]
    else:
        record["tests"][name] = result
    write_card(directory, read_config(directory), record)


def _build_front_matter(config: ModelConfig) -> str:
    """Build the YAML metadata of the Hugging Face Hub. It holds no free text, and no licence is implied."""
    metadata = {
        "library_name": "ray-persona",
        "pipeline_tag": "text-classification",
        "language": [code for code in config.languages if re.fullmatch("[a-z]{2,3}", code)],
        "tags": ["ray-persona", config.architecture, config.task],
    }
    return yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False).strip()


def _plot_learning_curve(history: list[dict], metric_name: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    x_key = "epoch" if "epoch" in history[0] else "penalty"
    titles = {"loss": "training loss", "dev_loss": "dev loss, calibrated", "dev_metric": f"dev {metric_name}"}
    y_keys = [key for key in titles if key in history[0]]
    figure = Figure(figsize=(3 * len(y_keys), 2.4), layout="constrained")
    for axes, y_key in zip(figure.subplots(1, len(y_keys)), y_keys, strict=True):
        axes.plot([entry[x_key] for entry in history], [entry[y_key] for entry in history], marker="o")
        axes.set(title=titles[y_key], xlabel=x_key, xscale="linear" if x_key == "epoch" else "log")
        if x_key == "epoch":
            axes.locator_params(axis="x", integer=True)
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": CURVE_FILE}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
