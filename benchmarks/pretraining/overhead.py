"""`pfm run`, with checkpoints, beside a bare DeepSpeed loop over the same model, in tokens per second.

Usage: python benchmarks/pretraining/overhead.py DATA
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

MODEL, STEPS, EVERY, BATCH = {"layers": 4, "width": 256, "context": 256}, 80, 20, 16
PLACEMENT = {"workers": 2, "zero": 2, "precision": "bf16", "compile": False}


def best_rate(times):
    """Over the fastest stretch that holds a checkpoint. The machine's own speed drifts by more than we measure."""
    return (
        EVERY
        * BATCH
        * MODEL["context"]
        / min(b - a for a, b in zip(times[EVERY:], times[2 * EVERY : -1], strict=False))
    )


def bare(folder, model):
    import deepspeed
    import torch
    import torch.distributed as dist

    import pfm_core
    import pfm_core.training.zero
    from pfm_core.devices import keep_freed_memory

    keep_freed_memory()
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=int(os.environ["RANK"]), world_size=2)

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = pfm_core.load(model).train()

        def forward(self, ids):
            return self.model.head(self.model.states(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()) / ids.numel()

    module = Loss()
    bucket = sum(each.numel() for each in module.parameters())
    zero = {"stage": 2, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    config = {"train_batch_size": BATCH, "bf16": {"enabled": True}, "gradient_clipping": 1, "zero_optimization": zero}
    adam = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
    engine, times = deepspeed.initialize(model=module, optimizer=adam, config=config)[0], []
    for ids in torch.randint(4096, (STEPS, BATCH // 2, MODEL["context"] + 1)):
        engine.backward(engine(ids))
        engine.step()
        times.append(time.perf_counter())
    Path(folder, "rate").write_text(str(best_rate(times)))
    dist.destroy_process_group()


def turn(folder):
    from ours import read_log

    command = [sys.executable, "-m", "pfm_flows", "run", f"{folder}/recipe.yaml", "--json"]
    only = ["--only", "pretrain"] if Path(folder, "workspace").exists() else []
    model = json.loads(subprocess.run(command + only, capture_output=True, check=True).stdout)["stages"]["pretrain"][
        "path"
    ]
    shared = os.environ | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": str(os.cpu_count() // 2), "DS_ACCELERATOR": "cpu"}
    Path(folder, "meeting").unlink(missing_ok=True)
    ranks = [
        subprocess.Popen([sys.executable, __file__, folder, model], env=shared | {"RANK": n, "LOCAL_RANK": n})
        for n in "01"
    ]
    assert not any(rank.wait() for rank in ranks)
    return best_rate([line["seconds"] for line in read_log(model)]), float(Path(folder, "rate").read_text())


if len(sys.argv) == 3:
    bare(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory() as folder:
        step = BATCH * MODEL["context"]
        pretrain = {"model": MODEL, "tokens": STEPS * step, "batch_tokens": step, "optimizer": "adamw"}
        recipe = {
            "sources": {"web": str(Path(sys.argv[1], "corpus/web_c4.jsonl.gz").resolve())},
            "tokenizer": {"vocab_size": 4096},
            "pretrain": pretrain | PLACEMENT | {"checkpoint_every": EVERY},
        }
        Path(folder, "recipe.yaml").write_text(yaml.safe_dump(recipe))
        run, loop = map(max, zip(*(turn(folder) for _ in range(3)), strict=True))
        print(f"| pfm run {run:,.0f} | bare loop {loop:,.0f} | {run / loop - 1:+.1%} |")
