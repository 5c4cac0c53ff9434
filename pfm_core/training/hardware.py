"""The machine that a worker trains on, as far as can be told without importing torch."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Dense bf16 TFLOPS from the makers' sheets, for estimates of time. The first name that matches counts.
_GPU_TFLOPS = {"B200": 2250, "H200": 989, "H100": 989, "A100": 312, "L40": 362, "A10": 125, "L4": 121, "4090": 165}
_OTHER_GPU_TFLOPS = 50
_GPU_UTILISATION = 0.4
_CORE_FLOPS = {"fp32": 5e10, "bf16": 8e10}  # what a recent core sustains in training


@dataclass(frozen=True)
class Hardware:
    host_memory: int
    cores: int
    bf16: bool  # whether the GPU, or without one the CPU, has units for it
    gpus: int = 0
    gpu_name: str = ""
    gpu_memory: int = 0
    fp8: bool = False

    @staticmethod
    def without_gpus() -> "Hardware":
        memory, flags = psutil.virtual_memory().total, set()
        with suppress(OSError, ValueError):  # a container may have less
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        with suppress(OSError):
            flags = set(Path("/proc/cpuinfo").read_text().split())
        return Hardware(memory, psutil.cpu_count() or 1, bool(flags & {"avx512_bf16", "amx_bf16"}))

    @staticmethod
    def with_gpus(count: int, name: str, memory: int, capability: float) -> "Hardware":
        host = Hardware.without_gpus()
        return Hardware(host.host_memory, host.cores, capability >= 8, count, name, memory, capability >= 8.9)

    @staticmethod
    def here() -> "Hardware":
        query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
        listed = subprocess.run(query, capture_output=True, text=True) if shutil.which(query[0]) else None
        gpus = listed.stdout.splitlines() if listed and not listed.returncode else []
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            gpus = gpus[: sum(name not in ("", "-1") for name in visible.split(","))]
        if not gpus:
            return Hardware.without_gpus()
        name, mebibytes, capability = gpus[0].split(", ")
        # A GPU that shares the host's memory reports none of its own.
        memory = int(mebibytes) << 20 if mebibytes.isdecimal() else psutil.virtual_memory().total
        return Hardware.with_gpus(len(gpus), name, memory, float(capability))

    def flops_of_a_worker(self, local_workers: int, bf16: bool) -> float:
        if not self.gpus:
            return _CORE_FLOPS["bf16" if bf16 else "fp32"] * self.cores / local_workers
        peak = next((rate for name, rate in _GPU_TFLOPS.items() if name in self.gpu_name), _OTHER_GPU_TFLOPS)
        return 1e12 * peak * _GPU_UTILISATION / (1 if bf16 else 8)
