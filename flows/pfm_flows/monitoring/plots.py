"""Pictures, as PNG. They are drawn once, when their figures are made, as matplotlib is slow to import."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from pfm_core import storage
from pfm_flows.summary import amount, printable

LOSS = "loss.png"  # in a model's folder
INK = "#2458c5"
_POINTS = 400


@contextmanager
def _figure(content: io.BytesIO, width: float, height: float) -> Iterator[Any]:
    with mock.patch.dict(os.environ, MPLCONFIGDIR=str(storage.cache_folder() / "matplotlib")):  # not in ~/.config
        from matplotlib import rc_context
        from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        yield (figure := Figure((width, height), layout="constrained"))
        figure.savefig(content, format="png", dpi=100)


@contextmanager
def picture(content: io.BytesIO, *heights: float) -> Iterator[Any]:
    """Axes, one above the other, whose drawing is in `content` after the block."""
    with _figure(content, 7.5, sum(heights)) as figure:
        yield figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]


def attention(tokens: Sequence[str], maps: Mapping[str, Any]) -> bytes:
    """A panel for each of `maps`, in which a row shows where its token looks."""
    columns, side = min(4, len(maps)), 1 + max(2, 0.14 * len(tokens))
    rows, labels = -(-len(maps) // columns), [printable(token)[:20] for token in tokens]
    with _figure(content := io.BytesIO(), columns * side, rows * side) as figure:
        for place, (title, weights) in enumerate(maps.items(), 1):
            axes = figure.add_subplot(rows, columns, place, title=title)
            axes.imshow(weights**0.5, cmap="Blues", vmin=0, vmax=1)  # the root shows small weights too
            axes.set_xticks(range(len(tokens)), labels, rotation=90, size=8)
            axes.set_yticks(range(len(tokens)), labels, size=8)
    return content.getvalue()


def loss_curve(records: Sequence[Mapping[str, Any]]) -> bytes:
    import numpy as np

    points = np.array([(each["tokens"], each["loss"]) for each in records if each["loss"] is not None]).reshape(-1, 2)
    stretches = np.array_split(points, max(1, min(_POINTS, len(points))))
    with picture(content := io.BytesIO(), 3) as [axes]:
        axes.plot(
            *np.array([each.mean(axis=0) for each in stretches]).T,
            color=INK,
            linewidth=1.2,
            marker="." * (len(points) < 30),
        )
        axes.set(xlabel="tokens", ylabel="training loss")
        axes.xaxis.set_major_formatter(lambda tokens, place: amount(tokens))
        axes.grid(alpha=0.25)
    return content.getvalue()
