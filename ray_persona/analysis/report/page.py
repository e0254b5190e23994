"""The entry point of `report`, and the Jinja environment that renders the page."""

import base64
import math
import posixpath
import re
from os import PathLike
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ray_persona.analysis.accuracy import AccuracyResult, describe_missing_accuracy
from ray_persona.analysis.compare import results
from ray_persona.analysis.plotting import PALETTE
from ray_persona.analysis.report import charts
from ray_persona.analysis.report.findings import ReportData
from ray_persona.profiles.run import FinishedRun

REPORT_FILE = "report.html"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # invalid in HTML


def report(out: str | PathLike[str]) -> str:
    """Write `<out>/report.html` for the run in the output directory `out`, and return its path."""
    run = FinishedRun.open(out)
    with run.open_derived_file(REPORT_FILE) as stream:
        stream.write(_render_page(ReportData(run)).encode(errors="replace"))
    return str(run.directory / REPORT_FILE)


def _render_page(data: ReportData) -> str:
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "basename": posixpath.basename,
        "describe_accuracy": AccuracyResult.describe_result,
        "describe_missing_accuracy": describe_missing_accuracy,
        "format_count": "{:,}".format,
        "format_number": _format_number,
        "format_p_value": results.format_p_value,
        "format_percent": _format_percent,
        "pluralize": _pluralize,
        "rank_rows": results.rank_rows,
        "to_svg_url": _to_svg_url,
    }
    environment.tests |= {
        "significant": results.is_significant,
        "length_dependent": results.depends_on_length,
    }
    template = environment.get_template("page.html.jinja")
    html = template.render(data=data, record=data.record, charts=charts, palette=PALETTE).lstrip()
    return _CONTROL_CHARACTER.sub("\ufffd", html)


def _format_number(value: Any, scale: float = 1) -> str:
    """Format `value` with the decimals that give `scale` two significant digits, between 2 and 6."""
    if value is None or math.isnan(value):
        return "–"
    decimals = min(max(1 - math.floor(math.log10(scale)), 2), 6) if scale > 0 else 2
    return f"{value:z,.{decimals}f}".replace("-", "−")


def _format_percent(count: float, total: float = 1) -> str:
    """Format `count / total` as a percentage that never rounds to 0% or 100%."""
    fraction = count / total if total else 0
    return "<0.1%" if 0 < fraction < 0.001 else ">99.9%" if 0.999 < fraction < 1 else f"{fraction:.1%}"


def _to_svg_url(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()


def _pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
