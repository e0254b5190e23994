"""The forest plot of a comparison: a row per score and a panel per contrast."""

import math
from itertools import chain, groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ray_persona.analysis.columns import ScoreColumn
from ray_persona.analysis.compare.results import (
    Comparison,
    Row,
    depends_on_length,
    format_p_value,
    is_significant,
    rank_rows,
)
from ray_persona.analysis.plotting import (
    MUTED_COLOR,
    PAGE_WIDTH,
    PALETTE,
    TEXT_COLOR,
    estimate_label_margin,
    format_label,
    set_row_labels,
)
from ray_persona.analysis.significance import FALSE_DISCOVERY_RATE

_MAX_CONTRASTS, _MAX_PANEL_COLUMNS = 12, 4
_MIN_SCORES = 10  # the limit on scores is shared among the rows of panels, down to this
_JOURNAL_WIDTH = 7.2  # inches, as are the other sizes
_ROW_HEIGHT, _AXIS_HEIGHT, _FOOTER_HEIGHT, _TITLE_LINE_HEIGHT = 0.19, 0.55, 0.32, 0.17
_PANEL_GAP, _NUMBERS_WIDTH = 0.25, 2.15
_RATE = f"{FALSE_DISCOVERY_RATE}".removeprefix("0")
_SIGNIFICANT, _LENGTH_DEPENDENT, _NONSIGNIFICANT = range(3)
_MARKERS: list[dict] = [  # the shapes and fills also differ, for printing in greyscale
    {"label": f"q ≤ {_RATE}", "marker": "o", "color": PALETTE[0]},
    {"label": f"† q ≤ {_RATE}, but not when adjusted for post length", "marker": "D", "color": PALETTE[1]},
    {"label": f"q > {_RATE}", "marker": "o", "color": "#98a2b3", "markerfacecolor": "white"},
]


def plot_forest(comparison: Comparison, max_scores: int = 60) -> Figure:
    """Plot the effect sizes and intervals of at most `max_scores` scores, preferring significant ones."""
    ranked_rows = rank_rows(comparison.rows)
    strongest_contrasts = list(dict.fromkeys(row["contrast"] for row in ranked_rows))[:_MAX_CONTRASTS]
    contrasts = [name for name in comparison.contrasts if name in strongest_contrasts]
    block_count = math.ceil(len(contrasts) / _MAX_PANEL_COLUMNS)
    column_count = math.ceil(len(contrasts) / block_count)
    ranked_rows = [row for row in ranked_rows if row["contrast"] in contrasts]
    scores = _select_scores(comparison, ranked_rows, max(max_scores // block_count, _MIN_SCORES))
    lines: list[ScoreColumn | str] = []  # a string is the heading of a model
    for model, model_scores in groupby(scores, lambda score: score.model):
        lines += [model, *model_scores]
    labels = [line if isinstance(line, str) else line.target for line in lines]
    line_indices = {line.name: index for index, line in enumerate(lines) if not isinstance(line, str)}
    rows = [row for row in ranked_rows if row["score"] in line_indices]

    width = _JOURNAL_WIDTH if column_count < 3 else PAGE_WIDTH
    left, right = estimate_label_margin(labels), _NUMBERS_WIDTH if len(contrasts) == 1 else 0.15
    panel_width = (width - left - right - _PANEL_GAP * (column_count - 1)) / column_count
    titles = {row["contrast"]: _format_panel_title(row, int(panel_width * 11.5)) for row in rows}
    title_height = 0.15 + _TITLE_LINE_HEIGHT * max(title.count("\n") + 1 for title in titles.values())
    panel_height = _ROW_HEIGHT * len(lines)
    block_height = title_height + panel_height + _AXIS_HEIGHT
    footnote = _describe_truncation(comparison, len(scores), len(contrasts))
    footer_height = _FOOTER_HEIGHT + _TITLE_LINE_HEIGHT * bool(footnote)
    height = block_count * block_height + footer_height
    bounds = [0, *chain.from_iterable((row["effect_size_low"], row["effect_size_high"]) for row in rows)]
    limits = np.array([min(bounds), max(bounds)]) + np.ptp(bounds) * np.array([-0.04, 0.04])

    figure = Figure((width, height))
    for index, contrast in enumerate(contrasts):
        block, column = divmod(index, column_count)
        x = left + column * (panel_width + _PANEL_GAP)
        y = height - block * block_height - title_height - panel_height
        axes = figure.add_axes((x / width, y / height, panel_width / width, panel_height / height))
        panel_rows = {line_indices[row["score"]]: row for row in rows if row["contrast"] == contrast}
        _draw_panel(axes, lines, labels if column == 0 else [""] * len(labels), panel_rows)
        axes.set(xlim=limits, xlabel=comparison.effect_name)
        axes.set_title(titles.get(contrast, format_label(contrast)), size=9, y=1)
        if len(contrasts) == 1:
            _draw_numbers(axes, panel_rows)
    _draw_footer(figure, rows, footnote, footer_height)
    return figure


def _select_scores(comparison: Comparison, ranked_rows: list[Row], max_count: int) -> list[ScoreColumn]:
    """Select each model's first score in `ranked_rows`, then the next ones. Sort them by model and effect."""
    ranked = [ScoreColumn(row["score"], row["model"]) for row in ranked_rows]
    strongest_by_model = {score.model: score for score in reversed(ranked)}
    selected = list(dict.fromkeys([*strongest_by_model.values(), *ranked]))
    models = list(dict.fromkeys(row["model"] for row in comparison.rows))
    effects = {row["score"]: row["effect_size"] for row in reversed(comparison.rows)}
    return sorted(selected[:max_count], key=lambda score: (models.index(score.model), -effects[score.name]))


def _format_panel_title(row: Row, max_length: int) -> str:
    if len(row["contrast"]) <= max_length or row["level"] is None:
        return format_label(row["contrast"], max_length)
    level_lines = (row["level"], row["contrast"].removeprefix(row["level"]).lstrip())
    return "\n".join(format_label(line, max_length) for line in level_lines)


def _get_marker_index(row: Row) -> int:
    return (
        _LENGTH_DEPENDENT
        if depends_on_length(row)
        else _SIGNIFICANT
        if is_significant(row)
        else _NONSIGNIFICANT
    )


def _draw_panel(axes: Axes, lines: list[ScoreColumn | str], labels: list[str], rows: dict[int, Row]) -> None:
    set_row_labels(axes, labels)
    for index, (line, label) in enumerate(zip(lines, axes.get_yticklabels(), strict=True)):
        if isinstance(line, str):
            label.set_fontweight("bold")
            axes.axhspan(index - 0.4, index + 0.4, color="#f1f4f8", linewidth=0, zorder=0)
    axes.axvline(0, color=MUTED_COLOR, linewidth=0.8, zorder=1)
    axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    axes.grid(axis="x")
    for index, row in rows.items():
        style = _MARKERS[_get_marker_index(row)]
        interval = [row["effect_size_low"], row["effect_size_high"]]
        axes.plot(interval, [index, index], color=style["color"], linewidth=1.3, solid_capstyle="butt")
        axes.plot(row["effect_size"], index, markersize=4.5, **style)


def _draw_numbers(axes: Axes, rows: dict[int, Row]) -> None:
    """Print each effect size, its interval and q to the right of the only panel."""
    cells = {-1.2: ("effect [95% interval]", "q", MUTED_COLOR)}
    for index, row in rows.items():
        effect = "{effect_size:z.2f} [{effect_size_low:z.2f}, {effect_size_high:z.2f}]".format_map(row)
        q_value = "† " * depends_on_length(row) + format_p_value(row["q"])
        cells[index] = effect.replace("-", "−"), q_value, TEXT_COLOR if is_significant(row) else MUTED_COLOR
    for y, (*texts, color) in cells.items():
        for text, offset in zip(texts, (_NUMBERS_WIDTH - 0.65, _NUMBERS_WIDTH - 0.1), strict=True):
            style: dict = {"ha": "right", "va": "center", "size": 8, "color": color, "annotation_clip": False}
            axes.annotate(text, (1, y), (offset * 72, 0), ("axes fraction", "data"), "offset points", **style)


def _describe_truncation(comparison: Comparison, score_count: int, contrast_count: int) -> str:
    totals = len({row["score"] for row in comparison.rows}), len(comparison.contrasts)
    counts = zip((score_count, contrast_count), totals, ("scores", "contrasts"), strict=True)
    parts = [f"{count} of {total} {noun}" for count, total, noun in counts if count < total]
    return f"Shown: {' and '.join(parts)}, by significance and effect size." if parts else ""


def _draw_footer(figure: Figure, rows: list[Row], footnote: str, footer_height: float) -> None:
    height = figure.get_figheight()
    marker_indices = sorted(set(map(_get_marker_index, rows)))
    handles = [Line2D([], [], markersize=4.5, linewidth=1.3, **_MARKERS[index]) for index in marker_indices]
    anchor = (0.5, footer_height / height)
    figure.legend(
        handles=handles, loc="upper center", bbox_to_anchor=anchor, ncols=3, frameon=False, fontsize=8
    )
    figure.text(0.5, 0.08 / height, footnote, ha="center", size=8, color=MUTED_COLOR)
