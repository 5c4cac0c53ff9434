"""Launch a training function on Ray Train's workers, in one process group."""

import os
import pkgutil
import tempfile
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from pfm_core import storage
from pfm_core.errors import Failure, Mistake
from pfm_flows.engines.cluster import Cluster
from pfm_flows.engines.reaper import MARK


# Ray's own torch backend opens a port on every interface, and imports torch in three more processes.
class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the other ranks' GPUs


class _Backend(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner is a process that needs Ray's dashboard, to free what the end of our job frees anyway.
        return [
            each for each in super()._create_default_callbacks() if not isinstance(each, PlacementGroupCleanerCallback)
        ]


def launch(cluster: Cluster, function: str, arguments: Mapping[str, Any], workers: int | None) -> Future[Any]:
    """Call `module:function` on every rank. Its result on rank 0, which JSON must hold, is the future's."""
    resources = cluster.resources()
    workers = workers or resources.gpus or 1
    if 0 < resources.gpus < workers:
        raise Mistake(f"workers is {workers}, but the cluster has {resources.gpus} GPUs, and each needs its own.")
    cpus = resources.cpus_for_each(workers)
    scratch = f"{arguments['folder']}/ray-train"
    trainer = _Trainer(
        _on_each_rank,
        train_loop_config={"function": function, "arguments": arguments, "cpus": cpus, "scratch": scratch},
        backend_config=_Backend(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=resources.gpus > 0, resources_per_worker={"CPU": cpus}
        ),
        run_config=ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=scratch),
    )
    future: Future[Any] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            result = storage.read_json(f"{scratch}/result.json")
            storage.remove(scratch)
            future.set_result(result)
        except BaseException as error:
            causes = [getattr(each, "_base_exc", each) for each in getattr(error, "worker_failures", {}).values()]
            future.set_exception(next((cause for cause in causes if isinstance(cause, Failure)), error))

    # Off the main thread, Ray Train leaves Ctrl-C to us.
    threading.Thread(target=fit, daemon=True).start()
    return future


def _on_each_rank(config: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, ranks = context.get_world_rank(), context.get_world_size()
    on_gpu, device = bool(ray.get_gpu_ids()), context.get_local_rank()
    if on_gpu:
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device().index)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_RANK": str(device)}
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpu else "cpu"
    torch.set_num_threads(max(1, int(config["cpus"])))

    meeting = broadcast_from_rank_zero(_meeting_point(context.get_local_world_size() == ranks) if rank == 0 else None)
    dist.init_process_group("nccl" if on_gpu else "gloo", meeting, rank=rank, world_size=ranks)
    result = pkgutil.resolve_name(config["function"])(**config["arguments"])
    if rank == 0:
        storage.write_json(f"{config['scratch']}/result.json", result)
    dist.destroy_process_group()


def _meeting_point(one_machine: bool) -> str:
    """Where the ranks find each other: a file if they can, since that opens no port."""
    if one_machine:
        return f"file://{os.environ.get(MARK, tempfile.gettempdir())}/ranks-{uuid.uuid4().hex}"
    from ray.train._internal.utils import get_address_and_port

    return "tcp://{}:{}".format(*get_address_and_port())
