"""Label a file of any size, a part at a time: in this process, or if it is large on Ray."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import psutil

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.tasks import CHATTING
from pfm_core.tasks.columns import names_in
from pfm_core.tasks.evaluation import rows_of
from pfm_core.tasks.examples import Examples, stream_examples
from pfm_core.tasks.settings import Asking
from pfm_core.tasks.task import task_of
from pfm_flows.engines.cluster import Cluster

if TYPE_CHECKING:
    from pfm_core.models.model import Model

PART = 4096  # examples
LARGE = 12  # parts, from which Ray is worth its start
_GPU_PARTS = 16  # in a task, as each loads the model anew

Row = dict[str, Any]


def task_for(own: Architecture) -> str:
    by_head = {"labels": "classify" if len(own.labels) > 1 else "regress", "tags": "tag", "spans": "answer-span"}
    if own.task in CHATTING:
        return "sft"
    return own.task or by_head.get(own.output, "seq2seq" if own.gives_tokens and own.causal else "classify")


def predict(
    model: str, data: str, settings: Asking, workers: int | None = None, address: str = "local"
) -> Iterator[Row]:
    """A row for each example, in their order."""
    own = origin.read_architecture(model)
    task_of(settings).refuse(own)
    first = list(itertools.islice(parts := _parts(model, data, settings), LARGE))
    parts = itertools.chain(first, parts)
    with Cluster(address) as cluster:
        if workers != 1 and (workers or cluster.is_outside or len(first) == LARGE):
            workers = workers or _usual_workers(cluster, own)
        if cluster.is_outside or (workers or 1) > 1:
            yield from _on_ray(cluster, workers or 1, model, parts, settings)
        else:
            loaded = _load(model)
            yield from (row for part in parts for row in _rows(loaded, part, settings))


def _usual_workers(cluster: Cluster, own: Architecture) -> int:
    """One for each GPU or core, as far as this machine's memory holds a model for each."""
    resources, hardware = cluster.survey()
    fitting = max(1, psutil.virtual_memory().available // (12 * own.parameters + (1 << 30)))
    return resources.units if hardware.gpus or cluster.is_outside else min(resources.units, int(fitting))


def _parts(model: str, data: str, settings: Asking) -> Iterator[Examples]:
    """By default from the columns that the model was trained on, or else from the usual ones."""
    with origin.folder_of(model, [origin.TASK, "config.json"]) as folder:
        trained = (storage.read_json(str(folder / origin.TASK)) or {}).get("columns", {})
    if settings.columns or settings.layout or settings.map or settings.task != origin.read_architecture(model).task:
        trained = {}
    layouts = [trained or settings.columns]
    if trained and all(names_in(column) == [column] for column in trained.values() if isinstance(column, str)):
        layouts.append({role: role for role in trained})  # but a template has text that the model needs
    mistakes = []
    for columns in layouts:
        parts = stream_examples(data, settings.model_copy(update={"columns": columns}), False, PART)
        try:
            return itertools.chain([next(parts)], parts)
        except Mistake as error:
            mistakes.append(error)
    raise mistakes[0]


def _on_ray(cluster: Cluster, workers: int, model: str, parts: Iterator[Examples], settings: Asking) -> Iterator[Row]:
    resources, waiting = cluster.resources(), deque[Any]()
    threads, gpus = resources.threads(min(workers, resources.units)), int(bool(resources.gpus))
    while some := list(itertools.islice(parts, _GPU_PARTS if gpus else 1)):
        waiting.append(cluster.submit(_work, model, some, settings, threads, num_cpus=threads, num_gpus=gpus))
        if len(waiting) > workers:
            yield from cluster.get(waiting.popleft())
    for result in waiting:
        yield from cluster.get(result)


def _load(model: str) -> "Model":
    from pfm_core.inference.placement import on_device

    return on_device(model)


@functools.lru_cache(1)
def _kept(model: str, digest: str) -> "Model":
    """By a worker, between its tasks."""
    return _load(model)


def _work(model: str, parts: Iterable[Examples], settings: Asking, threads: int) -> list[Row]:
    import torch

    torch.set_num_threads(threads)
    loaded = _kept(*origin.pin(model, origin.MODEL))
    return [row for part in parts for row in _rows(loaded, part, settings)]


def _rows(model: "Model", examples: Examples, settings: Asking) -> Iterator[Row]:
    from pfm_core.inference.scoring import quietly

    task = task_of(settings)
    return rows_of(task, examples, task.predict(model, examples, quietly))
