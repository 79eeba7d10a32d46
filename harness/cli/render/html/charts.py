"""The charts, as SVG. Their text takes the page's colour, and their lines suit light and dark."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.cli.render.html.layers import lay_out
from harness.errors import printable
from harness.receipts.receipt import Receipt

_BLUE, _ORANGE, _GREY, _RED = "#3580d4", "#d9730d", "#8a8f98", "#e0443e"
_WIDTH = 4.8  # inches: its text can still be read when it shrinks to a phone
_LEAST_SHARE, _MOST_SHARE = 1e-4, 1e3
_HALF_A_BOX = 0.27
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "harness",  # or its ids are random
    "text.parse_math": False,
    "font.size": 10,
    "axes.edgecolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@contextmanager
def _drawing(height: float) -> Iterator[Any]:
    """The user's matplotlibrc is set aside, and the browser has its own fonts."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((_WIDTH, height), layout="constrained").add_subplot()


def _svg(axes: Any) -> Markup:
    """matplotlib escapes each text. Every chart numbers its groups alike, so those ids go."""
    out = io.StringIO()
    axes.figure.savefig(out, format="svg", transparent=True, metadata=_NO_METADATA)
    svg = re.sub(r"<style.*?</style>", "", out.getvalue(), flags=re.DOTALL)
    return Markup(re.sub(r'<g id="[\w.]+"', "<g", svg[svg.index("<svg") :]))


def _short(name: str, most: int = 28) -> str:
    text = printable(name)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def draw_curves(curves: Mapping[str, Mapping[int, float]], label: str) -> Markup:
    """The last one is the run in question, and any before it is what it is compared with."""
    with _drawing(2.8) as axes:
        for (name, points), colour in zip([*curves.items()][::-1], (_BLUE, _ORANGE), strict=False):
            marker = "o" if len(points) < 30 else None
            axes.plot([*points], [*points.values()], c=colour, lw=1.3, marker=marker, label=name)
        axes.set(xlabel="step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(color=_GREY, alpha=0.25)
        if len(curves) > 1:
            axes.legend(reverse=True)
        return _svg(axes)


def draw_gates(shares: Mapping[str, float]) -> Markup:
    """Each gate's worst error, as a share of its bound."""
    with _drawing(0.7 + 0.19 * len(shares)) as axes:
        ends = [min(max(share, _LEAST_SHARE), _MOST_SHARE) for share in shares.values()]
        colours = [_BLUE if share <= 1 else _RED for share in shares.values()]
        axes.hlines(range(len(ends)), _LEAST_SHARE, ends, colors=colours, lw=1, alpha=0.5)
        axes.scatter(ends, range(len(ends)), c=colours, s=18, clip_on=False)
        axes.axvline(1, color=_RED, ls="--", lw=1)
        axes.set(xscale="log", xlim=(_LEAST_SHARE, 2 * max(1, *ends)), ylim=(len(ends) - 0.4, -0.8))
        axes.set_xticks([_LEAST_SHARE, 0.01, 1], ["≤0.01%", "1%", "bound"])
        axes.set_yticks(range(len(ends)), map(_short, shares), fontsize=9)
        axes.minorticks_off()
        return _svg(axes)


def draw_lineage(ordered: Sequence[Receipt]) -> Markup:
    """Each receipt lies below all that it cites. Only the nearest citations get an arrow."""
    places, routes = lay_out({x.id: list(x.inputs.upstream.values()) for x in ordered})
    depths = Counter(depth for _, depth in places.values())
    with _drawing(0.75 * len(depths)) as axes:
        axes.set(xlim=(0, 1), ylim=(len(depths) - 0.5, -0.5))
        axes.set_axis_off()
        for receipt in ordered:
            passed, place = receipt.verdict == "pass", places[receipt.id]
            name = _short(receipt.stage, max(48 // depths[place[1]], 4))
            text = f"{name}\n{receipt.id[:8]}{'' if passed else ', failed'}"
            box = {"boxstyle": "round,pad=0.4", "fc": "none", "ec": _BLUE if passed else _RED}
            axes.text(*place, text, ha="center", va="center", bbox=box, size=9)
        for first, *between, last in routes:
            points = [(first[0], first[1] + _HALF_A_BOX)]
            points += [(x, y + side * _HALF_A_BOX) for x, y in between for side in (-1, 1)]
            axes.plot(*zip(*points, strict=True), c=_GREY, lw=1)
            arrow = {"arrowstyle": "->", "color": _GREY, "shrinkA": 0, "shrinkB": 1}
            axes.annotate("", (last[0], last[1] - _HALF_A_BOX), points[-1], arrowprops=arrow)
        return _svg(axes)
