"""Matplotlib style, layout helpers, and rendering to SVG and PDF."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from unicodedata import east_asian_width

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE_WIDTH = 10.4  # inches; the page displays figures at about their nominal size
TEXT_COLOR, MUTED_COLOR, AXIS_COLOR, ACCENT_COLOR = "#1f2733", "#667085", "#c9d0da", "#2f6db3"
PALETTE = (ACCENT_COLOR, "#e0812c", "#2a9d78", "#b5508f")  # safe for the common types of colour blindness
_MAX_PANEL_COLUMNS = 5
_MAX_LABEL_LENGTH = 26
_VARYING_METADATA = {"svg": ["Creator", "Date", "Format", "Type"], "pdf": ["CreationDate"]}

_STYLE = {
    "text.parse_math": False,  # `$` in a user-supplied name is literal
    "svg.fonttype": "none",  # emit <text> elements, so that the browser's fonts render every script
    "svg.hashsalt": "report",  # deterministic element ids
    "pdf.fonttype": 42,  # TrueType, because many journals reject Type 3 fonts
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.labelcolor": MUTED_COLOR,
    "axes.edgecolor": AXIS_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#edf0f4",
    "xtick.color": AXIS_COLOR,
    "xtick.labelcolor": MUTED_COLOR,
    "xtick.labelsize": 8,
    "ytick.color": AXIS_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
    "ytick.labelsize": 8,
    "lines.markersize": 5,
    "figure.constrained_layout.wspace": 0.06,
}


def render_figure(plot: Callable[[], Figure], file_format: str, *, is_transparent: bool = False) -> bytes:
    """Render the result of `plot` as "svg" or "pdf", in a fixed style that ignores the user's rcParams."""
    buffer = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        metadata = dict.fromkeys(_VARYING_METADATA[file_format])
        plot().savefig(buffer, format=file_format, dpi=140, transparent=is_transparent, metadata=metadata)
    return buffer.getvalue()


def render_as_svg[**Parameters](plot: Callable[Parameters, Figure]) -> Callable[Parameters, Markup]:
    """Decorate `plot` to return inline SVG."""

    @wraps(plot)
    def render_svg(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Markup:
        svg = render_figure(lambda: plot(*args, **kwargs), "svg", is_transparent=True).decode()
        # Every figure uses the same group ids, but an id must be unique in the page.
        return Markup(re.sub(r'<g id="\w+"', "<g", svg[svg.index("<svg") :]))

    return render_svg


def create_figure(height: float, width: float = PAGE_WIDTH) -> tuple[Figure, Axes]:
    """Create a figure with one Axes. Sizes are in inches."""
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def create_panels(
    titles: Sequence[str], height: float, left_margin: float = 0.2, gap: float = 0.35
) -> tuple[Figure, list[Axes]]:
    """Create a grid with one Axes per title. Sizes are in inches.

    Margins are fixed, which renders in half the time of a constrained layout.
    """
    row_count = math.ceil(len(titles) / _MAX_PANEL_COLUMNS)
    column_count = max(math.ceil(len(titles) / row_count), 3)
    top_margin, bottom_margin, right_margin = 0.28, 0.3, 0.2
    width = (PAGE_WIDTH - left_margin - right_margin - gap * (column_count - 1)) / column_count
    figure_height = row_count * (top_margin + height + bottom_margin)
    figure, panels = Figure((PAGE_WIDTH, figure_height)), []
    for index, title in enumerate(titles):
        row, column = divmod(index, column_count)
        x = left_margin + column * (width + gap)
        y = (row_count - 1 - row) * figure_height / row_count + bottom_margin
        axes = figure.add_axes(
            (x / PAGE_WIDTH, y / figure_height, width / PAGE_WIDTH, height / figure_height)
        )
        axes.set_title(format_label(title, 20), y=1)
        axes.locator_params(nbins=3, steps=[1, 2, 5, 10])
        panels.append(axes)
    return figure, panels


def estimate_label_margin(names: Sequence[str]) -> float:
    """Estimate the left margin, in inches, that `set_row_labels` needs for `names`."""
    widths = (
        sum(2 if east_asian_width(character) in "WF" else 1 for character in format_label(name))
        for name in names
    )
    return 0.25 + 0.08 * max(widths)


def set_row_labels(axes: Axes, names: Sequence[str]) -> None:
    """Label the y axis with `names`, with row 0 at the top."""
    axes.set_yticks(range(len(names)), [format_label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0, labelcolor=TEXT_COLOR, labelsize=9)
    axes.spines["left"].set_visible(False)


def format_label(name: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Replace unprintable characters with spaces, and truncate to `max_length` with an ellipsis."""
    name = "".join(character if character.isprintable() else " " for character in name[: max_length + 1])
    return name if len(name) <= max_length else name[: max_length - 1] + "…"
