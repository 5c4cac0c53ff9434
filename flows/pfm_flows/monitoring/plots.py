"""Pictures, as PNG. They are stored with their figures, as matplotlib is slow to import."""

import io
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pfm_core import storage
from pfm_flows.summary import amount, printable

CURVES = "curves.png"  # in a model's folder
INK = "#2458c5"
_POINTS = 400
_DRAWING = threading.Lock()  # matplotlib's settings are global, and the live view draws too
_OF_ROUNDS = {"reward": "reward", "kl": "KL, in nats", "length": "tokens in a reply"}


@contextmanager
def _figure(content: io.BytesIO, width: float, height: float) -> Iterator[Any]:
    is_ours = "MPLCONFIGDIR" not in os.environ
    os.environ.setdefault("MPLCONFIGDIR", str(storage.cache_folder() / "matplotlib"))  # not in ~/.config
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if is_ours:
        os.environ.pop("MPLCONFIGDIR", None)
    with _DRAWING, rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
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


def curves(records: Sequence[Mapping[str, Any]]) -> bytes:
    """The loss; or in reinforcement learning the reward, the KL and the length of each round."""
    import numpy as np

    rounds = [each for each in records if "samples" in each]
    along, labels = ("step", _OF_ROUNDS) if rounds else ("tokens", {"loss": "training loss"})
    with picture(content := io.BytesIO(), *[1.8 if rounds else 3] * len(labels)) as panels:
        for axes, (name, label) in zip(panels, labels.items(), strict=True):
            known = [(each[along], each[name]) for each in rounds or records if each[name] is not None]
            stretches = np.array_split(np.reshape(known, (-1, 2)), max(1, min(_POINTS, len(known))))
            means = np.array([each.mean(axis=0) for each in stretches])
            axes.plot(*means.T, color=INK, linewidth=1.2, marker="." * (len(known) < 30))
            axes.set(ylabel=label)
            axes.xaxis.set_major_formatter(lambda value, place: amount(value))
            axes.grid(alpha=0.25)
        panels[-1].set(xlabel=along)
    return content.getvalue()
