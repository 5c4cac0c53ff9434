"""What the ways of fitting share: their loop, with its log and checkpoints, and the folder that they leave."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import safetensors.numpy

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.objectives.settings import Objective
from pfm_core.shards.packing import Array
from pfm_core.training import history
from pfm_core.training.metrics import MetricsLog
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement
from pfm_tokenizers import Tokenizer

FORMAT = 1  # of a checkpoint

Outcome = tuple[dict[str, str], dict[str, Any]]  # the digests of a model's files, and the run's figures
Update = Callable[[int, int], tuple[float, float]]  # a thread's share of a step: the sum of the losses, and their count


@dataclass(frozen=True)
class Fitting:
    architecture: Architecture
    tokenizer: str  # its folder
    objective: Objective
    schedule: Schedule
    tokens: int  # in all steps
    seed: int
    placement: Placement
    threads: int
    folder: str

    def run(self, state: Mapping[str, Array], update: Update, progress: Callable[[int, int], None]) -> dict[str, Any]:
        """All threads change `state` at once, without locks (Recht et al., 2011)."""
        (resumed, seconds), steps, every = self._restore(state), self.schedule.steps, self.placement.checkpoint_every
        log, saved_at = MetricsLog(self.folder, resumed, self.folder), time.monotonic()
        started = saved_at - seconds
        with ThreadPoolExecutor(self.threads) as pool:
            for step in range(resumed + 1, steps + 1):
                total, count = np.sum(list(pool.map(update, [step] * self.threads, range(self.threads))), axis=0)
                if not math.isfinite(total):
                    raise Failure(f"Training diverged. Lower the learning_rate, now {self.schedule.learning_rate}.")
                seconds = time.monotonic() - started
                if step % self.placement.log_every == 0 or step == steps:
                    loss = total / count if count else math.nan
                    log.add({"step": step, "tokens": self.tokens * step // steps, "loss": loss, "seconds": seconds})
                waited = timedelta(seconds=time.monotonic() - saved_at)
                is_due = waited >= every if isinstance(every, timedelta) else step % every == 0
                if is_due and step < steps:
                    log.flush()
                    self._save(state, step, seconds)
                    saved_at = time.monotonic()
                progress(step, steps)
        log.flush()
        records = history.logged_steps(self.folder)
        losses = [each["loss"] for each in records if each["loss"] is not None][-max(1, len(records) // 20) :]
        return {
            "loss": statistics.fmean(losses or [0]),
            "train_seconds": seconds,
            "resumed_from_step": resumed,
            "steps": steps,
        }

    def write(self, vectors: Array, tokenizer: Tokenizer, stats: dict[str, Any]) -> Outcome:
        """The special tokens, which stand for no word, get no direction."""
        vectors[list(tokenizer.specials.values())] = 0
        weights = safetensors.numpy.save({"embedding.weight": np.ascontiguousarray(vectors)}, {"format": "pt"})
        files = storage.write_folder(self.folder, {"model.safetensors": weights})
        files |= origin.describe(self.folder, replace(self.architecture, vocab_size=len(vectors)), tokenizer)
        return files, stats | {"parameters": vectors.size}

    def _save(self, state: Mapping[str, Array], step: int, seconds: float) -> None:
        content = safetensors.numpy.save({**state, "progress": np.array([FORMAT, seconds])})
        storage.write(history.checkpoint_file(self.folder, step, 0, 1), content)
        history.prune(self.folder, 1, 0)

    def _restore(self, state: Mapping[str, Array]) -> tuple[int, float]:
        if not (step := max(history.checkpoints(self.folder), default=0)):
            return 0, 0
        url = history.checkpoint_file(self.folder, step, 0, 1)
        try:
            saved = safetensors.numpy.load(storage.read(url))
        except safetensors.SafetensorError:
            raise Failure(f"{url} is damaged. Delete its folder to start over.") from None
        if saved["progress"][0] > FORMAT:
            raise Failure(f"{url} was written by a newer pfm. Upgrade pfm to resume from it.")
        for name, values in state.items():
            values[:] = saved[name]
        return step, float(saved["progress"][1])
