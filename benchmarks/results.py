"""Render docs/results.md from the outputs of the job files in jobs/.

    python -m benchmarks.results [WORK_DIRECTORY]

results.json caches the metrics, so a job that was not rerun keeps its rows.
"""

import json
import sys
from pathlib import Path

from jinja2 import StrictUndefined, Template

from ray_persona.models.config import STARTERS, STARTERS_DIRECTORY

BENCHMARKS_DIRECTORY = Path(__file__).parent
METRICS_CACHE = BENCHMARKS_DIRECTORY / "results.json"
INTERVAL_FORMAT = "{value:.3f} ({low:.3f} to {high:.3f})"


def find_result(work_directory: Path, name: str, test_prefix: str) -> dict | None:
    """Find a cross-validation's result, or a model's first recorded test whose title has `test_prefix`."""
    directory = STARTERS_DIRECTORY / name if name in STARTERS else work_directory / name
    if (directory / "result.json").exists():
        return json.loads((directory / "result.json").read_bytes())
    if (directory / "metrics.json").exists():
        tests = json.loads((directory / "metrics.json").read_bytes())["tests"]
        return next((result for title, result in tests.items() if title.startswith(test_prefix)), None)
    return None


def write_results_page(work_directory: Path) -> None:
    """Write docs/results.md, and replace the cache with the metrics that the page uses."""
    cached_metrics = json.loads(METRICS_CACHE.read_bytes()) if METRICS_CACHE.exists() else {}
    used_metrics = {}

    def format_metric(name: str, metric: str, test_prefix: str = "", pattern: str = INTERVAL_FORMAT) -> str:
        key = " ".join(filter(None, (name, test_prefix, metric)))
        result = find_result(work_directory, name, test_prefix)
        if not result and key not in cached_metrics:
            return "not run"
        used_metrics[key] = result["metrics"][metric] if result else cached_metrics[key]
        return pattern.format(**used_metrics[key])

    def format_baseline(name: str, metric: str, test_prefix: str = "") -> str:
        return format_metric(name, metric, test_prefix, "{baseline:.3f}")

    source = (BENCHMARKS_DIRECTORY / "results.md.jinja").read_text()
    template = Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    page = template.render(format_metric=format_metric, format_baseline=format_baseline)
    (BENCHMARKS_DIRECTORY.parent / "docs" / "results.md").write_text(page)
    lines = (f" {json.dumps(key)}: {json.dumps(values)}" for key, values in sorted(used_metrics.items()))
    METRICS_CACHE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_results_page(Path(sys.argv[1] if sys.argv[1:] else "work"))
