"""Fit a training run to its hardware: the placement that the recipe leaves open, and what it will cost."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture, rows_of_logits
from pfm_core.training.hardware import Hardware
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement

BUCKET = 50_000_000  # elements that ZeRO reduces or gathers at once; by default it takes 2 GB, whatever the model
_RUNTIME_BYTES = {"cpu": 6e8, "gpu": 2e9}  # of a worker with no model
_USABLE = 0.9  # of the memory
_GPU_TOKENS, _CORE_TOKENS = 65536, 1024  # in a micro-batch: more would not be faster
_BF16_CPU_WIDTH = 128  # a narrower model trains in moments, so it may as well be exact
_COMPILE_SECONDS = 120  # shorter runs lose more by compiling than they gain


@dataclass(frozen=True)
class Arrangement:
    workers: int
    zero: int
    offload: bool
    activation_checkpointing: bool
    precision: str
    compile: bool
    micro_batch: int
    micro_batches: int  # of each worker in a step


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    schedule: Schedule
    example_tokens: float  # on average
    longest: int
    hardware: Hardware
    workers: int
    local_workers: int  # on one machine
    trained: float = 1  # the share of the weights that is not frozen

    @property
    def _best_tokens(self) -> int:
        # With few targets, or an LSTM's many small steps, what each micro-batch costs weighs more.
        per_core = _CORE_TOKENS * (1 if self.architecture.output == "next" or self.architecture.labels else 4)
        return _GPU_TOKENS if self.hardware.gpus else per_core * max(2, self.hardware.cores // self.local_workers)

    @property
    def flops(self) -> float:
        per_token = replace(self.architecture, context=self.longest).training_flops_per_token
        return per_token * self.example_tokens * self.schedule.batch_size * self.schedule.steps

    def seconds(self, precision: str) -> float:
        return self.flops / self.workers / self.hardware.flops_of_a_worker(self.local_workers, precision != "fp32")

    def memory(self, arrangement: Arrangement) -> tuple[float, float]:
        """The bytes that a worker needs on its GPU, and on the host."""
        model, zero, on_gpu = self.architecture, arrangement.zero, bool(self.hardware.gpus)
        parameters, size = model.parameters, 4 if arrangement.precision == "fp32" else 2
        share = parameters / self.workers if zero else parameters
        with_muon = self.schedule.optimizer == "muon"
        moments = 8 - 4 * with_muon * min(1, (model.matrix_parameters - model.token_width * model.outputs) / parameters)
        masters = 8 if zero or size < 4 else 0  # fp32 weights and gradients of the optimiser's own
        optimiser = self.trained * share * (moments + masters)
        checkpoint = self.trained * parameters / self.workers * (4 + moments)

        weights = size * (share * (not arrangement.offload) if zero == 3 else parameters)
        gradients = (size + 4 * (arrangement.micro_batches > 1 and size < 4)) * (share if zero > 1 else parameters)
        gradients *= self.trained
        buffers = (4 + 2 * size) * (min(parameters, BUCKET) + model.width * model.vocab_size)
        # What a block keeps of a token for the backward pass. A CPU also keeps its attention scores.
        block = size * (16 * model.width + 4 * model.mlp_width + (not on_gpu) * model.heads * self.longest)
        layers = model.layers + 2 * model.encoder_layers  # a decoder's block has a second attention
        token = block * layers
        if arrangement.activation_checkpointing:
            token = 2 * block + size * model.width * layers
        tokens = arrangement.micro_batch * self.longest
        logits = 8 * model.vocab_size * min(tokens, rows_of_logits(model.vocab_size, on_gpu))

        computing, host = weights + gradients + buffers + tokens * token + logits, _RUNTIME_BYTES["cpu"] + checkpoint
        if arrangement.offload:
            host += optimiser + size * share * (zero == 3)
        else:
            computing += optimiser
        return (_RUNTIME_BYTES["gpu"] + computing, host) if on_gpu else (0, host + computing)

    def arrange(self, placement: Placement) -> Arrangement:
        """The fastest arrangement that `placement` allows and that fits."""
        has = (self.hardware.gpu_memory, self.hardware.host_memory / self.local_workers)
        for arrangement in self._arrangements(placement):
            needs = self.memory(arrangement)
            if all(needed <= _USABLE * held for needed, held in zip(needs, has, strict=True)):
                return arrangement
        short = int(needs[0] <= _USABLE * has[0])
        settings = ("zero", "offload", "activation_checkpointing", "micro_batch")
        fixed = [name for name in settings if getattr(placement, name) is not None]
        raise Mistake(
            f"The model does not fit: with workers: {self.workers}, each needs about {needs[short] / 1e9:.1f} GB of "
            f"{('GPU', 'host')[short]} memory, and has {has[short] / 1e9:.1f} GB. Choose a smaller model or context, "
            f"or more {'machines' if short else 'GPUs'}{', or leave out ' * bool(fixed)}{' and '.join(fixed)}."
        )

    def _arrangements(self, placement: Placement) -> Iterator[Arrangement]:
        """From the fastest to the most frugal."""
        precision = self._precision(placement)
        ours = math.ceil(self.schedule.batch_size / self.workers)
        largest = min(ours, placement.micro_batch or max(1, int(self._best_tokens / self.example_tokens)))
        sizes = [largest] if placement.micro_batch else [largest >> n for n in range(largest.bit_length())]
        # Stage 0 has nothing to offload, and would average the ranks' gradients in bf16.
        lowest = int((precision != "fp32" and self.workers > 1) or bool(placement.offload))
        stages = [max(lowest, self.workers > 1), 2, 3] if placement.zero is None else [max(lowest, placement.zero)]
        offloads = [False, True][: 1 + bool(self.hardware.gpus)] if placement.offload is None else [placement.offload]
        recomputes = placement.activation_checkpointing
        # Examples of many lengths would be compiled again and again, and ZeRO 3's hooks break up every graph.
        pays = self.example_tokens == self.longest and self.seconds(precision) > _COMPILE_SECONDS
        for offload, recompute, zero, size in itertools.product(
            offloads, [False, True] if recomputes is None else [recomputes], stages, sizes
        ):
            if (zero or not offload) and (zero < 3 or precision != "fp8"):
                compiled = pays if placement.compile is None else placement.compile
                count = math.ceil(ours / size)
                yield Arrangement(
                    self.workers, int(zero), offload, recompute, precision, compiled, math.ceil(ours / count), count
                )

    def _precision(self, placement: Placement) -> str:
        hardware, model = self.hardware, self.architecture
        if placement.precision == "fp8":
            if not hardware.fp8:
                raise Mistake("precision: fp8 needs a GPU of compute capability 8.9 or more, such as an H100.")
            if model.output != "next" or not model.attends:
                raise Mistake("precision: fp8 needs rows of one length, which only causal Transformers have.")
            if any(size % 16 for size in (model.width, model.head_width, model.mlp_width, self.example_tokens)):
                raise Mistake("precision: fp8 needs a width, head width and context that are multiples of 16.")
        pays = hardware.bf16 and (hardware.gpus or model.width >= _BF16_CPU_WIDTH)
        return placement.precision or ("bf16" if pays else "fp32")
