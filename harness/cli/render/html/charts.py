"""The charts, as SVG. Their text takes the page's colour, and their lines suit light and dark."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.errors import printable
from harness.receipts.receipt import Receipt

_BLUE, _ORANGE, _GREY, _RED = "#3580d4", "#d9730d", "#8a8f98", "#e0443e"
_WIDTH = 4.8  # inches: its text can still be read when it shrinks to a phone
_LEAST_SHARE, _MOST_SHARE = 1e-4, 1e3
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
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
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
    by_id, depths = {one.id: one for one in ordered}, dict[str, int]()
    cited = {x.id: [i for i in x.inputs.upstream.values() if i in by_id] for x in ordered}

    levels: dict[int, list[str]] = defaultdict(list)
    while len(depths) < len(by_id):  # an id is a digest of the ids that it cites, so this ends
        for id_ in by_id:
            if id_ not in depths and all(one in depths for one in cited[id_]):
                depths[id_] = 1 + max((depths[one] for one in cited[id_]), default=-1)
                levels[depths[id_]].append(id_)
    widest = max(map(len, levels.values()))
    places = {
        id_: ((index + 0.5) / len(level), depth)
        for depth, level in levels.items()
        for index, id_ in enumerate(level)
    }
    with _drawing(0.75 * len(levels)) as axes:
        axes.set(xlim=(0, 1), ylim=(len(levels) - 0.5, -0.5))
        axes.set_axis_off()
        boxes = {}
        for id_, receipt in by_id.items():
            passed = receipt.verdict == "pass"
            text = f"{_short(receipt.stage, 48 // widest)}\n{id_[:8]}{'' if passed else ', failed'}"
            box = {"boxstyle": "round,pad=0.4", "fc": "none", "ec": _BLUE if passed else _RED}
            boxes[id_] = axes.text(*places[id_], text, ha="center", va="center", bbox=box, size=9)
        for id_, nearest in cited.items():
            further = {one for other in nearest for one in cited[other]}
            for source in (one for one in dict.fromkeys(nearest) if one not in further):
                is_far = depths[id_] - depths[source] > 1
                bend = is_far * (0.25 if places[source][0] < places[id_][0] else -0.25)
                arrow: dict[str, Any] = {
                    "arrowstyle": "->",
                    "color": _GREY,
                    "connectionstyle": f"arc3,rad={bend}",
                }
                arrow |= {"patchA": boxes[source], "patchB": boxes[id_], "shrinkA": 6, "shrinkB": 6}
                axes.annotate("", places[id_], places[source], arrowprops=arrow)
        return _svg(axes)
