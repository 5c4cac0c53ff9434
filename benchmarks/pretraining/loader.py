"""The loader on one core: its rate, what each of 64 ranks reads, and finding a batch among a trillion tokens.

Usage: python benchmarks/pretraining/loader.py DATA
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pfm_core.objectives.examples.plain import causal_rows
from pfm_core.pieces import Store, parquet
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.stream import Stream

WEIGHTS = {0: {"a": 1, "b": 1, "c": 2, "d": 1}}


def mixture(folder, context):
    return Mixture(Store(folder), f"{folder}/trillion.parquet", WEIGHTS, context, 0)


def write_trillion(folder):
    """Four sources, whose shards are names for the one real one."""
    real = pq.read_table(f"{folder}/row_groups.parquet")
    copies = -(-(10**12) // real["tokens"].to_numpy().sum())
    table = real.take(np.tile(np.arange(len(real)), copies))
    shard = np.arange(len(table)) // 16  # as many row groups as a piece gives
    sources = pa.array(list(WEIGHTS[0])).take(np.searchsorted([0.7, 0.9, 0.98], shard / shard[-1]))
    names = pa.array([f"shards/{number:032x}.parquet" for number in range(shard[-1] + 1)]).take(shard)
    Path(folder, "trillion.parquet").write_bytes(
        parquet(table.set_column(0, "source", sources).set_column(1, "shard", names))
    )
    Path(folder, "real").symlink_to(real["shard"][0].as_py())


def measure(folder):
    Mixture(Store(folder), f"{folder}/row_groups.parquet", {0: {"all": 1}}, 8, 0).tokens([0])  # the imports
    started = time.perf_counter()
    mixed = mixture(folder, 2048)
    mixed.tokens(mixed.by_lane(range(400_000 * 1024, 400_001 * 1024))[:16])
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line).split()[1]
    print(f"Opening, and a rank's rows of step 400,000: {time.perf_counter() - started:.2f} s, {int(peak) >> 10} MB")

    for context in (128, 1024, 4096):
        mixed, size = mixture(folder, context), (1 << 19) // context
        started = time.perf_counter()
        for step in range(400):
            places = mixed.by_lane(range(step * size, (step + 1) * size))
            for part in range(8):
                causal_rows(mixed.tokens(places[part * size // 8 : (part + 1) * size // 8]), 0, 1).positions()
        print(f"Context {context}: {400 * size * context / (time.perf_counter() - started) / 1e6:.0f}M tokens/s")

    mixed = mixture(folder, 2048)
    with mock.patch.object(Stream, "_read", autospec=True, side_effect=Stream._read) as read:
        for step in range(200):
            mixed.tokens(mixed.by_lane(range(step * 1024, (step + 1) * 1024))[160:176])
    print(f"One of 64 ranks reads {read.call_count * (1 << 18) / (200 * 1024 * 2048):.1%} of the tokens")


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with mock.patch.object(Store, "url", lambda store, name: f"{store.root}/real"):
            measure(sys.argv[2])
    else:
        from corpus import Corpus

        with tempfile.TemporaryDirectory() as folder:
            Corpus(sys.argv[1], folder, 32768)
            write_trillion(folder)
            subprocess.run([sys.executable, __file__, "--measure", folder], check=True)
