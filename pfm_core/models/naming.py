"""Between our parameters and the tensors in a family's Hugging Face folder."""

import fnmatch
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Weights, parameter_shapes
from pfm_core.models.families import FAMILIES
from pfm_core.models.families.family import Family, Form

_OLD_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


@dataclass(frozen=True)
class Stored:
    """A tensor of the folder: one or more of our parameters, stacked."""

    name: str
    parts: list[str]
    form: Form
    stacked: list[int]  # the shape of our parts together

    @property
    def shape(self) -> list[int]:
        return list(self.form.shape or self._turned)

    @property
    def _turned(self) -> list[int]:
        return self.stacked[::-1] if self.form.transposed else self.stacked

    def join(self, weights: Weights) -> Tensor:
        stacked = torch.cat([weights(part) for part in self.parts]) * self.form.factor
        return (stacked.t() if self.form.transposed else stacked).reshape(self.shape)

    def part(self, name: str, stored: Tensor) -> Tensor:
        turned = stored.reshape(self._turned)
        chunk = (turned.t() if self.form.transposed else turned).chunk(len(self.parts))[self.parts.index(name)]
        return chunk.to(torch.float32, copy=True, memory_format=torch.contiguous_format).div_(self.form.factor)


def stored_tensors(architecture: Architecture) -> Iterator[Stored]:
    family, shapes = FAMILIES[architecture.family], parameter_shapes(architecture)
    forms, layers = family.forms(architecture), range(max(architecture.layers, architecture.encoder_layers))
    table = family.names(architecture) if family.modules else {name: name for name in shapes}
    for theirs, ours in table.items():
        for layer, kind in itertools.product(map(str, layers if "#" in theirs else [0]), ("", ".weight", ".bias")):
            parts = [part + kind for part in ours.replace("#", layer).split()]
            if parts[0] in shapes:
                name, (rows, *rest) = theirs.replace("#", layer) + kind, [shapes.pop(part) for part in parts][0]  # noqa: RUF015
                form = next((form for pattern, form in forms.items() if fnmatch.fnmatch(name, pattern)), Form())
                yield Stored(name, parts, form, [len(parts) * rows, *rest])
    assert not shapes, f"{family.name} has no name for {', '.join(shapes)}"


def plain_name(family: Family, name: str) -> str:
    """The same for every way in which a tensor is named. Folders saved from the bare trunk leave out its prefix."""
    for pattern, replacement in {rf"^{family.trunk}\.": "", **_OLD_NAMES, **family.aliases}.items():
        name = re.sub(pattern, replacement, name)
    return name
