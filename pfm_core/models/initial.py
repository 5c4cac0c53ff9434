"""A new model's weights. Each depends only on the seed and its name."""

import math
import re

import torch
import xxhash
from torch import Tensor

from pfm_core.models.architecture import Architecture


def initial_weight(name: str, shape: torch.Size, architecture: Architecture, seed: int) -> Tensor:
    """Blocks start as the identity, since what writes to the residual stream is zero. So does a classifier's head."""
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith(".weight")))
    if name.endswith(".out.weight") or (name == "head.weight" and architecture.labels):
        return torch.zeros(shape)
    std = architecture.embedding_scale if name.endswith("embedding.weight") else 0.4 / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {name}".encode()))
    weight = torch.empty(shape).normal_(std=std, generator=generator)
    if architecture.positions == "learned" and (name.startswith("encoder.") or not architecture.causal):
        _aim_at_neighbours(name.removeprefix("encoder."), weight, architecture)
    return weight


def _aim_at_neighbours(name: str, weight: Tensor, architecture: Architecture) -> None:
    """Make two heads of each layer look at the tokens on either side, by waves in the positions' first channels.

    A mask says nothing but where it stands. Left to find its neighbours through random positions, an encoder
    predicts only the tokens' frequencies for a long time.
    """
    waves = min(architecture.head_width, architecture.token_width // 2) // 2
    frequencies = 0.1 + 1.9 * (torch.arange(1, waves + 1) * 0.618034 % 1) ** 1.3  # any first few are well spread
    if name == "position_embedding.weight":
        angles = torch.arange(len(weight))[:, None] * frequencies
        pairs = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        weight.zero_()[:, : 2 * waves] = 2 * architecture.embedding_scale * pairs
    elif name == "projection.weight":
        weight *= 2.5  # which keeps the size of its input
        weight[: 2 * waves] = torch.eye(2 * waves, weight.shape[1])
    elif waves and (found := re.fullmatch(r"blocks\.(\d+)\.attention\.(query|key)\.weight", name)):
        gain = (4 * architecture.head_width**0.5 / waves) ** 0.5  # for the same scores at any size
        is_last = architecture.shared or int(found[1]) == architecture.layers - 1
        for head in range(min(2, architecture.heads - is_last)):  # a classifier needs one that reads the whole text
            angles = frequencies * (-1) ** (head + int(found[1])) * (found[2] == "key")
            turns = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], -1).view(-1, 2, 2)
            weight[head * architecture.head_width :][: 2 * waves, : 2 * waves] = gain * torch.block_diag(*turns)
