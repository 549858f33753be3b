"""What all the plots share: their axes, colours and legends."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.rcsetup import cycler

# Keeps matplotlib from reading a name such as $x$ as mathematics.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
REFERENCE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "linestyle": "--", "zorder": 1}

# Okabe and Ito's colours, which stay apart without colour vision. In grey the dashes still do.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
_MARKERS = "os^Dv"


def style(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def marker(number: int) -> str:
    return _MARKERS[number % len(_MARKERS)]


def new_panels(figsize: tuple[float, float], rows: int = 1, columns: int = 1) -> list[Axes]:
    figure = pyplot.figure(figsize=figsize, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in panels:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_prop_cycle(cycler(color=_COLOURS))
    return panels


def axes(ax: Axes | None, figsize: tuple[float, float]) -> Axes:
    return new_panels(figsize)[0] if ax is None else ax


def legend(
    ax: Axes | FigureBase, handles: Sequence[Artist], names: Iterable[str], **options: Any
) -> None:
    # The names go in afterwards, because matplotlib drops one that begins with an underscore.
    box = ax.legend(handles, ["name"] * len(handles), **{"frameon": False} | options)
    for handle, text, name in zip(handles, box.get_texts(), names, strict=True):
        handle.set_label(name)
        text.set(text=name, **LITERAL)
