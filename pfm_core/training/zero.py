"""Everything that touches DeepSpeed, including its private parts, which tests/core/test_training.py pins."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as fragments
from torch import Tensor, nn

from pfm_core.training.schedule import Schedule

MOMENTS = ("exp_avg", "exp_avg_sq")

# On CPUs, DeepSpeed would otherwise spend a minute compiling this, and need a C++ compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@dataclass(frozen=True)
class Slice:
    """The stretch of a flattened parameter, or of one of its moments, that this rank owns."""

    name: str
    start: int
    values: Tensor  # a view: writing to it changes the engine


class Engine:
    """A module and its AdamW optimiser, under a ZeRO stage."""

    def __init__(self, module: nn.Module, schedule: Schedule, zero: int, bf16: bool, micro_batches: int) -> None:
        self.parameters = dict(module.named_parameters())
        self.shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self.zero = max(zero, bf16)  # stage 0 keeps no fp32 weights where we can reach them
        self.micro_batches = micro_batches
        groups: list[dict[str, Any]] = [
            {"params": [each for each in module.parameters() if each.ndim > 1]},
            {"params": [each for each in module.parameters() if each.ndim == 1], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=schedule.weight_decay, fused=True)
        # The default buckets take 2 GB each, however small the model.
        bucket = min(sum(shape.numel() for shape in self.shapes.values()), 50_000_000)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": micro_batches,
            "gradient_clipping": schedule.clip,
            "bf16": {"enabled": bf16},
            "zero_optimization": {"stage": self.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
            "steps_per_print": 1 << 62,
        }
        self._engine = deepspeed.initialize(model=module.train(), optimizer=self.adam, config=config)[0]

    def step(self, batches: list[Any], loss_of: Callable[[dict[str, Tensor]], Tensor], rate: float) -> Tensor:
        """One update along the gradient of `loss_of`, summed over all ranks' batches. Returns our share."""
        for group in self.adam.param_groups:
            group["lr"] = rate
        losses = []
        for batch in batches:
            loss = loss_of(self._engine(batch))
            # DeepSpeed averages over ranks and micro-batches.
            self._engine.backward(loss * (dist.get_world_size() * self.micro_batches))
            self._engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def slices(self, moment: str | None = None) -> Iterator[Slice]:
        """What this rank holds of the fp32 weights, or of one of their moments. Under stage 0, all of it."""
        if moment and self.zero in (1, 2):
            self._engine.optimizer._relink_hp_params_optimizer_state()  # or only the first group's are found
        parameter: Any
        for name, parameter in self.parameters.items():
            if self.zero == 0:
                yield Slice(name, 0, (self.adam.state[parameter][moment] if moment else parameter).detach().view(-1))
            elif self.zero == 3:
                values = parameter._z3_optimizer._get_fp32_opt_state_partition(parameter, False, moment)[0]
                start = dist.get_rank() * len(values)  # partitions are padded to one length
                yield Slice(name, start, values.detach()[: max(0, self.shapes[name].numel() - start)])
            elif mapping := parameter._hp_mapping:
                yield Slice(name, mapping.lp_fragment_address.start, mapping.get_hp_fragment(moment).detach())

    def restore(self, fill: Callable[[str | None], None], step: int, batches: list[Any]) -> None:
        """Continue after `step` updates; `fill` writes the `slices` of the weights, or of a moment."""
        fill(None)
        # An update at rate 0 spreads the weights to every rank, and creates the moments.
        self.step(batches, lambda sums: 0 * functools.reduce(torch.add, sums.values()), rate=0)
        for moment in MOMENTS:
            fill(moment)
        for state in self.adam.state.values():
            if state:
                state["step"].fill_(step)

    def weights(self) -> dict[str, Tensor]:
        """The whole fp32 weights on rank 0's CPU, and nothing elsewhere. Every rank must call this."""
        weights = {}
        for name, parameter in self.parameters.items():
            whole = fragments.safe_get_full_fp32_param(parameter) if self.zero else parameter
            if dist.get_rank() == 0:
                weights[name] = whole.detach().cpu()
        return weights
