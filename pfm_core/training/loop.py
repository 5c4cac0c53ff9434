"""The training loop."""

import math
import statistics
import time
from collections import deque
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pfm_core.devices import Fetch
from pfm_core.errors import Failure
from pfm_core.models.blueprint import Weights
from pfm_core.models.folder import save_model
from pfm_core.models.naming import stored_tensors
from pfm_core.objectives.objective import Objective
from pfm_core.training import ranks
from pfm_core.training.acceleration import accelerate, arrange_here
from pfm_core.training.checkpoints import Checkpoints
from pfm_core.training.metrics import MetricsLog
from pfm_core.training.pulse import Pulse, Stopped
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement
from pfm_core.training.spikes import Rollbacks, SpikeWatch
from pfm_core.training.steps import Feed, take_step
from pfm_core.training.validation import Selection, Validation
from pfm_core.training.zero import Engine

_WORTH_SAVING = 60  # seconds of training


class Trainer:
    """Trains on from the latest checkpoint in `folder`, and writes the model there. Every rank has one."""

    def __init__(
        self,
        objective: Objective[Any],
        weights: Weights,
        schedule: Schedule,
        placement: Placement,
        folder: str,
        pulse: Pulse,
        parent: str | None = None,
    ) -> None:
        """`weights` are the model's initial ones. `parent` is a checkpoint of a run that began as this one does."""
        self.objective, self.schedule, self.placement = objective, schedule, placement
        self.folder, self.pulse, self.terms = folder, pulse, list(objective.counts(objective.prepare([])))
        self.arrangement = accelerate(objective, arrange_here(objective, schedule, placement))
        pulse.micro_batch, pulse.steps = self.arrangement.micro_batch, schedule.steps
        self.engine = Engine(
            objective,
            lambda name: weights(name.removeprefix("model.")),
            schedule,
            self.arrangement,
            ranks.local_device(),
        )
        self.checkpoints = Checkpoints(folder, self.engine, schedule.stable_until, parent)
        self.feed = Feed(objective, schedule.batch_size, self.arrangement.micro_batches)
        self.selection: Selection | None = None

    def validate(self, validation: Validation) -> None:
        """Have the run end with the weights that score best."""
        self.selection = Selection(validation, self.engine.optimiser)

    def train(self) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns the digests of the model's files, on rank 0, and the run's figures."""
        resumed, progress = self._restore()
        self.rollbacks = Rollbacks(self.folder, self.schedule, progress.get("rollbacks", []))
        self.started = time.monotonic() - progress.get("seconds", 0)
        done = resumed
        while spike := self._advance(done):
            spike["first"] = max(spike["first"], self.checkpoints.earliest() + 1)
            self.rollbacks.add(spike)
            done, _ = self._restore(before=spike["first"])
        seconds = time.monotonic() - self.started
        if not self.watch.losses:
            raise Failure("No step had a finite loss and gradient.")
        with self.pulse.slow_work():
            chosen = self.selection.conclude() if self.selection else {"steps": self.schedule.steps}
            return self._export(), self._stats(resumed, seconds, chosen["steps"]) | chosen

    def _advance(self, done: int) -> dict[str, Any] | None:
        """Train to the last step, or until there is a spike to report."""
        schedule, every = self.schedule, self.placement.checkpoint_every
        unread: deque[tuple[int, float, Fetch, dict[str, Any]]] = deque()
        saved_at, saving, stopping = time.monotonic(), False, False
        for step, batches in self.feed.batches(self.rollbacks.steps_after(done)):
            overdue = isinstance(every, timedelta) and time.monotonic() - saved_at >= every.total_seconds()
            figures = take_step(self.engine, self.objective, batches, step, overdue, self.pulse)
            unread.append(
                (step, time.monotonic() - self.started, figures, self.feed.figures(step) | self._validate(step))
            )
            if self.selection and self.selection.has_given_up:
                break
            saving |= step == schedule.stable_until or (isinstance(every, int) and step % every == 0)

            # Reading a step's figures waits for it, so we read one step behind, unless we are about to save.
            while len(unread) > (0 if saving else 1):
                wanted, stop = self._read(*unread.popleft())
                saving, stopping = saving or wanted or stop, stopping or stop
                if spike := self.watch.spike():
                    return spike
            if saving and not self.watch.bad and step < schedule.steps and step % self.feed.round == 0:
                self._save(step, stopping)
                saved_at, saving = time.monotonic(), False
        while unread:
            self._read(*unread.popleft())
        if not self.watch.bad and time.monotonic() - saved_at > _WORTH_SAVING:
            self._save(schedule.steps, stopping=False)  # exporting and scoring can be interrupted too
        return self.watch.spike()

    def _validate(self, step: int) -> dict[str, float]:
        if not self.selection or (step % self.selection.validation.every and step < self.schedule.steps):
            return {}
        with self.pulse.slow_work():
            self.objective.eval()
            score = self.selection.judge(step)
            self.objective.train()
        return {"validation": score}

    def _read(self, step: int, seconds: float, figures: Fetch, more: dict[str, Any]) -> tuple[bool, bool]:
        """Log a step. Returns whether any rank wanted a checkpoint at it, and whether any wanted to stop."""
        wanted, stop, norm, taken, *terms = figures.result()
        loss = sum(terms)
        self.watch.see(step, loss, bool(taken))
        record = {"step": step, **more, "loss": loss, "learning_rate": self.schedule.rate_at(step)}
        record |= {"gradient_norm": norm, "seconds": seconds} | ({} if taken else {"skipped": True})
        record |= {f"loss/{name}": term for name, term in zip(self.terms, terms, strict=True) if len(terms) > 1}
        is_notable = step == self.schedule.steps or not taken or more.keys() & {"validation", "samples"}
        if self.log and (step % self.placement.log_every == 0 or is_notable):
            self.log.add(record)
        self.pulse.latest, self.pulse.saved, self.pulse.steady = record, self.checkpoints.latest, True
        if fault := self.feed.fault(record):
            if self.log:
                self.log.flush()
            dist.barrier()
            raise Failure(fault)
        return bool(wanted), bool(stop)

    def _save(self, step: int, stopping: bool) -> None:
        progress = {"losses": list(self.watch.losses), "rollbacks": self.rollbacks.spikes}
        with self.pulse.slow_work():
            if self.log:
                self.log.flush()
            self.checkpoints.save(step, progress | {"seconds": time.monotonic() - self.started})
            if stopping:
                self.checkpoints.wait()
                dist.barrier()
                raise Stopped

    def _restore(self, before: float = math.inf) -> tuple[int, dict[str, Any]]:
        with self.pulse.slow_work():
            step, progress, folder = self.checkpoints.restore(before)
            self.watch = SpikeWatch(self.schedule, progress.get("losses", ()))
            self.log = MetricsLog(self.folder, step, folder) if dist.get_rank() == 0 else None
        return step, progress

    def _export(self) -> dict[str, str]:
        """Rank 0 writes the weights one after the other, as all ranks send them."""
        result, files = self.objective.exported(self.engine.gather), {}
        if self.log:
            self.log.flush()
            files = save_model(result.model, self.folder, result.weights)
        else:
            for stored in stored_tensors(result.model.architecture):
                stored.join(result.weights)
        self.checkpoints.wait()
        dist.barrier()
        return files

    def _stats(self, resumed: int, seconds: float, steps: int) -> dict[str, Any]:
        spikes = self.rollbacks.spikes
        warnings = [f"Passed over a checkpoint. {fault}." for fault in self.checkpoints.damaged]
        warnings += ["Rolled back and left out steps {first} to {last}, as {reason}.".format(**each) for each in spikes]
        return {
            "parameters": sum(shape.numel() for name, shape in self.engine.shapes.items() if name.startswith("model.")),
            "trained_parameters": sum(self.engine.shapes[name].numel() for name in self.engine.parameters),
            "tokens": self.feed.figures(steps)["tokens"],
            "loss": statistics.fmean(list(self.watch.losses)[-max(1, steps // 20) :]),
            "train_seconds": seconds,
            "resumed_from_step": resumed,
            "skipped_steps": steps - int(self.engine.optimiser.scalars["updates"]),
            "rollbacks": spikes,
            "warnings": warnings,
            "device": self.engine.device.type,
            **asdict(self.arrangement),
        }
