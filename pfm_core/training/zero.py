"""Everything that touches DeepSpeed, including its private parts, which tests/core/test_training.py pins.

DeepSpeed partitions, gathers and reduces. It sees one group of parameters, so once per step it hands over
all of this rank's gradients together, and our optimiser takes it from there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pfm_core.models.blueprint import Weights
from pfm_core.training.arrangement import BUCKET, Arrangement
from pfm_core.training.optimiser import Optimiser, Slice, roles_of
from pfm_core.training.schedule import Schedule

# On CPUs, DeepSpeed would otherwise spend a minute compiling this, and need a C++ compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class _Relay(torch.optim.Optimizer):
    def __init__(self, module: nn.Module, update: Callable[[], None]) -> None:
        super().__init__([each for each in module.parameters() if each.requires_grad], {"lr": 0.0})
        self.update = update

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.update()


def _config(arrangement: Arrangement, parameters: int, device: torch.device) -> dict[str, Any]:
    bucket = min(parameters + parameters % 2, BUCKET)
    zero: dict[str, Any] = {"stage": arrangement.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": arrangement.micro_batches,
        "gradient_clipping": 0,
        "bf16": {"enabled": arrangement.precision != "fp32" and arrangement.zero > 0},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 1 << 62,
        "timers": {"throughput": {"enabled": False}},  # which would make the host wait for the GPU
    }
    if sums_in_fp32 := arrangement.micro_batches > 1 and arrangement.precision != "fp32" and arrangement.zero > 0:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if arrangement.zero == 3:
        # By default it keeps up to a billion parameters gathered, and all small ones for good.
        ahead = min(parameters // 16, 10 * BUCKET)
        zero |= {"sub_group_size": 1 << 62, "stage3_max_reuse_distance": 0, "stage3_max_live_parameters": ahead}
        zero |= {"stage3_prefetch_bucket_size": min(ahead, BUCKET)}
        zero |= {"stage3_param_persistence_threshold": min(parameters // 1000, 100_000)}
    elif not arrangement.offload and arrangement.zero > sums_in_fp32:  # wherever it lets us
        zero["compute_grad_norm"] = False  # we take the norm ourselves, and its check of it makes the host wait
    if arrangement.offload:
        for what in ("offload_optimizer", "offload_param")[: 1 + (arrangement.zero == 3)]:
            zero[what] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return config


class Engine:
    """A module and its optimiser under a ZeRO stage. It has no weights until `initialise`, or a checkpoint."""

    def __init__(
        self, module: nn.Module, weights: Weights, schedule: Schedule, arrangement: Arrangement, device: torch.device
    ) -> None:
        """`weights` gives the parameters that are on the meta device. The others start as they are.

        One that needs no gradient is frozen: it has no state, and is in no checkpoint.
        """
        self.arrangement, self.device = arrangement, device
        self._every = every = dict(module.named_parameters())
        self.parameters: dict[str, Any] = {name: each for name, each in every.items() if each.requires_grad}
        self.shapes = {name: each.shape for name, each in every.items()}
        given = {name: each.detach() for name, each in every.items() if not each.is_meta}
        self._initial: Weights = lambda name: given[name] if name in given else weights(name)
        roles = roles_of(module)
        like = torch.empty(0, dtype=torch.float32 if arrangement.precision == "fp32" else torch.bfloat16, device=device)
        self.dtype = like.dtype

        config = _config(arrangement, sum(shape.numel() for shape in self.shapes.values()), device)
        partitioner = deepspeed.zero.Init(nn.Module(), config_dict_or_path=config) if arrangement.zero == 3 else None
        for name, each in every.items():
            values = like.new_zeros(each.shape) if each.requires_grad else self._initial(name).to(like)
            torch.utils.swap_tensors(each, nn.Parameter(values, each.requires_grad))
            if partitioner:
                partitioner._convert_to_zero_parameters([each])
        self._relay = _Relay(module, self._update)
        self._engine = deepspeed.initialize(model=module.train(), optimizer=self._relay, config=config)[0]
        self._engine.enable_backward_allreduce = bool(arrangement.zero) or dist.get_world_size() > 1
        self._keeps_masters = not arrangement.zero and like.dtype != torch.float32  # the fp32 weights, as ZeRO would
        self._sums: dict[str, Tensor] = {}  # of the gradients of the step's earlier micro-batches, if so
        self._slices = {name: self._slice(name) for name in self.parameters}
        self.optimiser = Optimiser(self._slices, self.shapes, roles, schedule, arrangement.zero > 0, like)

    def _slice(self, name: str) -> Slice:
        """What this rank holds of a parameter's fp32 weights. Under stage 0, all of it."""
        parameter, zero = self.parameters[name], self.arrangement.zero
        if zero == 0:
            return Slice(0, parameter.detach().view(-1).float())
        if zero == 3:
            values = self._engine.optimizer._get_fp32_opt_state_partition(parameter, False)[0]
            start = dist.get_rank() * len(values)  # partitions are padded to one length
            return Slice(start, values.detach()[: max(0, self.shapes[name].numel() - start)])
        if mapping := parameter._hp_mapping:
            return Slice(mapping.lp_fragment_address.start, mapping.hp_fragment.detach())
        return Slice(0, self._relay.param_groups[0]["params"][0].detach()[:0])

    def initialise(self) -> None:
        """Go back to before the first step."""
        for tensor in (*self.optimiser.scalars.values(), *(part.values for part in self.optimiser.state.values())):
            tensor.zero_()
        for name, part in self._slices.items():
            if len(part.values):
                part.values.copy_(self._initial(name).flatten()[part.start :][: len(part.values)])
        self.spread()

    def spread(self) -> None:
        """Make the model compute with what has been written to the slices of its weights."""
        if self.arrangement.zero == 3:
            self._engine.optimizer._partition_all_parameters()
            self._engine.optimizer._reassign_or_swap_out_partitioned_parameters(0)
        elif self.arrangement.zero:
            self._engine.optimizer.update_lp_params()
        elif self._keeps_masters:
            weights = [each.detach().view(-1) for each in self.parameters.values()]
            torch._foreach_copy_(weights, [part.values for part in self._slices.values()])

    def step(
        self,
        batches: Sequence[Any],
        loss_of: Callable[[dict[str, Tensor]], Tensor],
        step: int,
        beat: Callable[[], None],
    ) -> tuple[Tensor, Tensor]:
        """One update along the gradient of the terms in `loss_of`, summed over all ranks' batches.

        Returns our share of each term, and what the optimiser reports.
        """
        # Where DeepSpeed finds the gradient not finite, it skips the update without calling us.
        self._step, self._report = step, torch.tensor([torch.nan, 0])
        losses = []
        for batch in batches:
            loss = loss_of(self._engine(batch))
            beat()
            # DeepSpeed averages over ranks and micro-batches.
            self._engine.backward(loss.sum() * (dist.get_world_size() * len(batches)))
            if self._keeps_masters and len(batches) > 1:
                self._accumulate()
            self._engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).sum(0), self._report

    def _gradients(self) -> dict[str, Tensor]:
        return {
            name: (torch.zeros_like(each) if each.grad is None else each.grad).flatten()  # None if it is unused
            for name, each in self.parameters.items()
        }

    def _accumulate(self) -> None:
        for name, gradient in self._gradients().items():
            self._sums[name] = self._sums[name].add_(gradient) if name in self._sums else gradient.float()
            self.parameters[name].grad = None

    def _update(self) -> None:
        if self.arrangement.zero:
            [flat] = self._relay.param_groups[0]["params"]  # of which the slices are views
            gradients = {
                name: flat.grad.narrow(0, part.values.storage_offset() - flat.storage_offset(), len(part.values))
                for name, part in self._slices.items()
            }
        else:
            gradients, self._sums = self._sums or self._gradients(), {}
        self._report = self.optimiser.step(gradients, self._step)
        if self._keeps_masters:
            self.spread()

    def gather(self, name: str) -> Tensor:
        """One whole fp32 parameter, on rank 0. Every rank must call this."""
        if not (part := self._slices.get(name)):
            return self._initial(name).to(self.device)
        whole = torch.zeros(self.shapes[name].numel(), device=self.device)
        whole[part.start :][: len(part.values)] = part.values
        if self.arrangement.zero:
            dist.reduce(whole, 0)
        return whole.view(self.shapes[name])

    def whole(self, name: str) -> Tensor:
        """One parameter as the model computes with it now, on every rank. Every rank must call this."""
        if self.arrangement.zero < 3:
            return self._every[name].detach()
        with deepspeed.zero.GatheredParameters(self._every[name]):
            return self._every[name].detach().clone()
