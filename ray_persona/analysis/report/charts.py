"""The report's charts, which the templates call to get inline SVG."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from ray_persona.analysis.columns import ScoreColumn
from ray_persona.analysis.compare.forest import plot_forest
from ray_persona.analysis.compare.results import Comparison
from ray_persona.analysis.plotting import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PAGE_WIDTH,
    PALETTE,
    TEXT_COLOR,
    create_figure,
    create_panels,
    estimate_label_margin,
    format_label,
    render_as_svg,
    set_row_labels,
)
from ray_persona.analysis.report.activity import DateHistogram
from ray_persona.analysis.report.groups import (
    MAX_TREND_GROUPS,
    LargestGroups,
    Trends,
    get_means_and_intervals,
)
from ray_persona.analysis.report.projection import PCAProjection
from ray_persona.analysis.report.scores import Population
from ray_persona.profiles.sums import to_matrix

MIN_RELIABILITY = 0.7  # the conventional minimum for research on groups
LOW_COLOR, HIGH_COLOR = "#b3541e", "#1f5aa0"
_MAX_FOREST_SCORES = 20
_DIVERGING_COLORMAP = LinearSegmentedColormap.from_list("low to high", [LOW_COLOR, "#eeeeec", HIGH_COLOR])


@render_as_svg
def plot_posts_per_user(counts: np.ndarray) -> Figure:
    """Plot the user `counts` in log2 bins of their post count."""
    figure, axes = create_figure(2.0, PAGE_WIDTH / 2)
    axes.bar(np.arange(len(counts)), counts, 0.94, align="edge", color=ACCENT_COLOR)
    axes.xaxis.set_major_formatter(lambda power, _: f"{2 ** int(power):,}")
    axes.locator_params(axis="x", integer=True, nbins=8)
    axes.set(xlim=(0, len(counts)), xlabel="posts")
    _format_count_axis(axes, "users")
    return figure


@render_as_svg
def plot_posts_over_time(histogram: DateHistogram) -> Figure:
    """Plot the post count of each day, month or year."""
    figure, axes = create_figure(2.0, PAGE_WIDTH / 2)
    edges = histogram.bin_edges.astype("datetime64[D]").astype(int)
    axes.bar(edges[:-1], histogram.post_counts, np.diff(edges) * 0.94, align="edge", color=ACCENT_COLOR)
    axes.set_xlabel(f"a bar is a {histogram.bin_unit}")
    _format_date_axis(axes, edges[0], edges[-1], 7)
    _format_count_axis(axes, "posts")
    return figure


@render_as_svg
def plot_histograms(population: Population, scores: Sequence[ScoreColumn]) -> Figure:
    """Plot a histogram of each score, with a line at its mean."""
    figure, panels = create_panels([score.target for score in scores], 1.0)
    for axes, score in zip(panels, scores, strict=True):
        distribution = population.distributions[score]
        values = distribution.values.astype(np.float64)
        bins = int(np.clip(2 * len(values) ** 0.4, 5, 50))
        axes.stairs(*np.histogram(values, bins), fill=True, color=ACCENT_COLOR, alpha=0.8)
        axes.axvline(distribution.mean, color=TEXT_COLOR, linewidth=1)
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    return figure


@render_as_svg
def plot_percentile_ranges(population: Population, scores: Sequence[ScoreColumn]) -> Figure:
    """Plot each score's mean and percentiles in two columns, for scores too many for histograms."""
    row_count = math.ceil(len(scores) / 2)
    figure = Figure((PAGE_WIDTH, 0.4 + 0.2 * row_count), layout="constrained")
    for axes, panel_scores in zip(
        figure.subplots(1, 2), (scores[:row_count], scores[row_count:]), strict=True
    ):
        distributions = [population.distributions[score] for score in panel_scores]
        rows = np.arange(len(panel_scores))
        percentiles = [distribution.compute_percentiles(5, 25, 75, 95) for distribution in distributions]
        p5, p25, p75, p95 = np.array(percentiles).T
        axes.hlines(rows, p5, p95, ACCENT_COLOR, linewidth=1)
        axes.hlines(rows, p25, p75, ACCENT_COLOR, linewidth=7, alpha=0.8)
        axes.plot(
            [distribution.mean for distribution in distributions],
            rows,
            "|",
            color=TEXT_COLOR,
            markersize=9,
            markeredgewidth=1.4,
        )
        axes.locator_params(axis="x", nbins=5)
        axes.grid(axis="x")
        set_row_labels(axes, [score.target for score in panel_scores])
    return figure


@render_as_svg
def plot_reliability(bands: Sequence[dict[str, Any]], scores: Sequence[ScoreColumn]) -> Figure:
    """Plot each score's reliability by post count. `bands` is a model's `reliability_by_posts`."""
    figure, panels = create_panels([score.target for score in scores], 0.9, left_margin=0.4, gap=0.5)
    log_post_counts = np.log2([band["min_posts"] for band in bands])
    for axes, score in zip(panels, scores, strict=True):
        values = np.array([band["reliability"][score.name] for band in bands], float)
        axes.axhline(MIN_RELIABILITY, color=MUTED_COLOR, linewidth=0.8, linestyle=":")
        axes.plot(
            log_post_counts + 0.5, values.clip(0), "o-", color=ACCENT_COLOR, markersize=4, clip_on=False
        )
        axes.set(xlim=(log_post_counts[0], log_post_counts[-1] + 1), ylim=(0, 1), yticks=[0, 0.5, 1])
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(lambda power, _: f"{2 ** int(power):,}")
    return figure


@render_as_svg
def plot_comparison(comparison: Comparison) -> Figure:
    """Plot the forest plot of `compare`, with fewer rows."""
    return plot_forest(comparison, max_scores=_MAX_FOREST_SCORES)


@render_as_svg
def plot_group_means(groups: LargestGroups, scores: Sequence[ScoreColumn]) -> Figure:
    """Plot each group's mean with its confidence interval, in one panel per score."""
    user_counts, rows = groups.rows["n_users"].to_pylist(), np.arange(len(groups.rows))
    names = [
        f"{format_label(name, 23 - len(f'{user_count:,}'))} ({user_count:,})"
        for name, user_count in zip(groups.names, user_counts, strict=True)
    ]
    figure, panels = create_panels(
        [score.target for score in scores], 0.1 + 0.19 * len(rows), estimate_label_margin(names)
    )
    colors = [PALETTE[row] if row < MAX_TREND_GROUPS else MUTED_COLOR for row in rows]
    for axes, score in zip(panels, scores, strict=True):
        means, lows, highs = get_means_and_intervals(groups.rows, score)
        axes.hlines(rows, lows, highs, colors, linewidth=1.5)
        axes.scatter(means, rows, 22, colors, zorder=3)
        axes.set_xlim(_compute_axis_limits(score, means, lows, highs))
        axes.grid(axis="x")
        set_row_labels(
            axes, names if axes.get_position().x0 == panels[0].get_position().x0 else [""] * len(names)
        )
    return figure


@render_as_svg
def plot_trends(trends: Trends, scores: Sequence[ScoreColumn]) -> Figure:
    """Plot each time series with its confidence band, in one panel per score."""
    figure, panels = create_panels([score.target for score in scores], 1.15, left_margin=0.6, gap=0.62)
    first_day, last_day = trends.start_days[[0, -1]]
    margin = max((last_day - first_day) / 25, 0.5)
    for axes, score in zip(panels, scores, strict=True):
        curves = [trends.compute_curve(rows, score) for _, rows in trends.series]
        for (days, means, lows, highs), color in zip(curves, PALETTE, strict=False):
            axes.fill_between(days, lows, highs, color=color, alpha=0.15, linewidth=0)
            axes.plot(
                days, means, color=color, linewidth=1.2, marker="o" if len(days) < 25 else "", markersize=2.5
            )
        axes.set_ylim(_compute_axis_limits(score, *np.concatenate(curves, axis=1)[1:]))
        _format_date_axis(axes, first_day - margin, last_day + margin, 4)
        axes.grid(axis="y")
    return figure


@render_as_svg
def plot_projection(projection: PCAProjection, scores: Sequence[ScoreColumn]) -> Figure:
    """Plot the projected posts, coloured by one score in each panel."""
    figure, panels = create_panels([score.target for score in scores], 1.8, left_margin=0.05, gap=0.2)
    marker_size = np.clip(4000 / len(projection.points), 2, 14)
    score_matrix = to_matrix(projection.posts, [score.name for score in scores])
    for axes, values in zip(panels, score_matrix, strict=True):
        low, high = np.percentile(values, [2, 98])
        axes.scatter(
            projection.points[:, 0],
            projection.points[:, 1],
            marker_size,
            values,
            cmap=_DIVERGING_COLORMAP,
            vmin=low,
            vmax=high,
            linewidths=0,
            rasterized=True,
        )
        axes.set(xticks=[], yticks=[])
    return figure


@render_as_svg
def plot_correlations(population: Population, scores: Sequence[ScoreColumn]) -> Figure:
    """Plot the lower triangle of the correlation matrix as a heat map."""
    matrix = population.compute_correlations(list(scores))[1:, :-1]
    ticks = np.arange(len(scores) - 1)
    figure, axes = create_figure(1.6 + 0.3 * len(ticks), min(2.4 + 0.44 * len(ticks), PAGE_WIDTH))
    edges = np.arange(len(scores)) - 0.5
    axes.pcolormesh(
        edges, edges, matrix, cmap=_DIVERGING_COLORMAP, vmin=-1, vmax=1, edgecolors="white", linewidth=1
    )
    for (row, column), r in np.ndenumerate(matrix):
        if not np.isnan(r):
            text = f"{r:z.2f}".replace("0.", ".").replace("-", "−")
            color = "white" if abs(r) > 0.65 else TEXT_COLOR
            axes.text(column, row, text, ha="center", va="center", size=7.5, color=color, in_layout=False)
    names = [f"{score.model}: {score.target}" for score in scores]
    set_row_labels(axes, names[1:])
    axes.set_xticks(ticks, map(format_label, names[:-1]), rotation=40, ha="right", rotation_mode="anchor")
    axes.tick_params(axis="x", length=0, labelcolor=TEXT_COLOR, labelsize=9)
    axes.spines["bottom"].set_visible(False)
    return figure


def _compute_axis_limits(
    score: ScoreColumn, means: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> tuple[Any, Any]:
    """Compute axis limits that ignore outlying intervals, such as those of two or three users."""
    if not (highs > lows).any():
        return None, None
    half_widths = np.maximum(highs - means, means - lows)
    capped_half_widths = np.fmin(np.nan_to_num(half_widths), 1.5 * np.nanmedian(half_widths))
    low, high = np.nanmin(means - capped_half_widths), np.nanmax(means + capped_half_widths)
    limits = np.clip([low - (high - low) / 15, high + (high - low) / 15], *score.bounds)
    return tuple(limits) if high > low else (None, None)


def _format_count_axis(axes: Axes, label: str) -> None:
    axes.locator_params(axis="y", integer=True, nbins=4)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_ylabel(label)
    axes.grid(axis="y")


def _format_date_axis(axes: Axes, first_day: float, last_day: float, max_ticks: int) -> None:
    """Label days since the Unix epoch with the coarsest of years, months and days that gives two ticks."""
    days = np.arange(np.ceil(first_day), np.floor(last_day) + 1, dtype=int).astype("datetime64[D]")
    for unit, date_format in (("Y", "%Y"), ("M", "%b ’%y"), ("D", "%d %b")):  # noqa: B007
        tick_days = days[days.astype(f"datetime64[{unit}]") == days]
        if len(tick_days) >= 2:
            break
    tick_days = tick_days[:: math.ceil(len(tick_days) / (max_ticks - (unit != "Y")))]
    axes.set_xticks(tick_days.astype(int), [format(day, date_format) for day in tick_days.tolist()])
    axes.set_xlim(first_day, last_day)
