"""One update of the slices that a rank owns: clip or skip, then Muon and AdamW. The host waits for none of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pfm_core.models.head import Head
from pfm_core.training import muon
from pfm_core.training.schedule import Schedule

BETAS, EPSILON = (0.8, 0.99), 1e-10
_ADAM, _CACHED = ("weight", "mean", "square"), 1 << 20
OUTLIER = 8  # times the typical norm of the gradient
SETTLING = 20  # updates, before there is a typical norm


@dataclass(frozen=True)
class Slice:
    """The stretch of a flattened parameter, or of its state, that this rank owns. It may be empty."""

    start: int
    values: Tensor  # a view: writing to it changes the engine


def roles_of(module: nn.Module) -> dict[str, str]:
    """Each parameter's kind, which decides its optimiser and rate. A tied head counts as the embedding."""
    kinds: dict[Tensor, str] = {}
    for role, kind in (("head", Head), ("embedding", nn.Embedding)):
        kinds |= {each.weight: role for each in module.modules() if isinstance(each, kind)}
    kinds |= {each: "position" for name, each in module.named_parameters() if "position_embedding" in name}
    kinds |= {each: "value" for name, each in module.named_parameters() if name.startswith("value.")}
    return {name: kinds.get(each, "matrix" if each.ndim == 2 else "vector") for name, each in module.named_parameters()}


class Optimiser:
    def __init__(
        self,
        weights: Mapping[str, Slice],
        shapes: Mapping[str, torch.Size],
        roles: Mapping[str, str],
        schedule: Schedule,
        partitioned: bool,
        like: Tensor,
    ) -> None:
        """`like` has the type and device in which the model computes, which under offload are not the slices'."""
        self.schedule, self.partitioned, self.like = schedule, partitioned, like
        self.weights = {name: part.values for name, part in weights.items()}
        some = next(iter(self.weights.values()))
        self.state = {f"weight:{name}": part for name, part in weights.items()}
        self.scalars = {"updates": some.new_zeros(()), "typical_norm": some.new_zeros(())}

        lengths = [{name: len(values) for name, values in self.weights.items()}]
        if partitioned:
            lengths *= dist.get_world_size()
            dist.all_gather_object(lengths, lengths[0])
        matrices = {name: shapes[name] for name in weights if roles[name] == "matrix" and schedule.optimizer == "muon"}
        self.stacks = muon.stacks(matrices, lengths, some)
        for stack in self.stacks:
            for name, values in zip(stack.names, stack.momentum.split(stack.lengths), strict=True):
                self.state[f"momentum:{name}"] = Slice(weights[name].start, values)

        self.adam_names: dict[str, list[str]] = {}  # by role
        for name, part in weights.items():
            if name not in matrices and len(part.values):
                self.adam_names.setdefault(roles[name], []).append(name)
                for moment in ("mean", "square"):
                    self.state[f"{moment}:{name}"] = Slice(part.start, torch.zeros_like(part.values))

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], step: int) -> Tensor:
        """Returns the gradient's norm, and 1 if the update was taken or 0 if it was skipped, alike on all ranks."""
        norm, rate = self._norm(gradients), self.schedule.rate_at(step)
        taken = self._accept(norm)
        divisor = torch.where(taken > 0, (norm / self.schedule.clip).clamp(min=1), torch.inf)
        for stack in self.stacks:
            gradient = torch.cat([gradients[name] for name in stack.names]).float().div_(divisor).nan_to_num_(0)
            self._muon(stack, gradient, taken, rate)
        for role, (weights, slopes, means, squares) in self._adam_groups(gradients):
            adamw(
                *(weights, [each.float() for each in slopes], means, squares, []),
                state_steps=list(self.scalars["updates"].repeat(len(weights))),
                fused=True,
                grad_scale=divisor,
                found_inf=1 - taken,
                lr=rate * self.schedule.relative_rates.get(role, 1),
                weight_decay=self.schedule.weight_decay * (role == "matrix"),
                beta1=BETAS[0],
                beta2=BETAS[1],
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
            )
        self.scalars["updates"] += taken
        return torch.stack([norm, taken])

    def _adam_groups(self, gradients: Mapping[str, Tensor]) -> Iterator[tuple[str, list[list[Tensor]]]]:
        """Weights, gradients and both moments. A CPU takes bf16 gradients in parts whose fp32 copies fit its cache."""
        for role, names in self.adam_names.items():
            weights, means, squares = ([self.state[f"{kind}:{name}"].values for name in names] for kind in _ADAM)
            group = [weights, [gradients[name] for name in names], means, squares]
            if not group[1][0].is_cpu or group[1][0].dtype == torch.float32 or role == "vector":
                yield role, group
                continue
            for tensors in zip(*group, strict=True):
                for parts in zip(*(each.split(_CACHED) for each in tensors), strict=True):
                    yield role, [[part] for part in parts]

    def _norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        square = torch.stack(torch._foreach_norm(list(gradients.values()))).float().square().sum()
        if self.partitioned:
            dist.all_reduce(total := square.to(self.like.device))
            square = total.to(square.device)
        return square.sqrt()

    def _accept(self, norm: Tensor) -> Tensor:
        """Outliers raise the typical norm too, so that a lasting change is soon accepted."""
        typical, updates = self.scalars["typical_norm"], self.scalars["updates"]
        limit = torch.where((updates >= SETTLING) & self.schedule.pretraining, OUTLIER * typical, torch.inf)
        seen = torch.where(norm.isfinite(), norm.minimum(limit), typical)
        typical.lerp_(seen, 1 / (updates + 1).clamp(max=SETTLING))
        return (norm.isfinite() & (norm <= limit)).float()

    def _muon(self, stack: muon.Stack, gradient: Tensor, taken: Tensor, rate: float) -> None:
        rows, columns = stack.shape
        update = stack.direction(gradient, taken, self.like)
        update *= rate * max(1, rows / columns) ** 0.5 * taken
        weights = [self.weights[name] for name in stack.names]
        torch._foreach_mul_(weights, 1 - rate * self.schedule.weight_decay * taken)
        torch._foreach_sub_(weights, update.split(stack.lengths))
