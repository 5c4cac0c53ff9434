"""The speed of the data stages beside datatrove, dolma and rensa, and how it scales.

Usage: python benchmarks/curation.py DATA peers PEERS_PYTHON DOLMA_PYTHON
       python benchmarks/curation.py DATA scale
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

import pfm_flows
from pfm_core.corpus.filters.language import model_path
from pfm_flows.engines.cluster import embedded_ray

FINEWEB = {"preset": "fineweb"}
RULES = {"preset": "none", "rules": ["gopher_repetition", "gopher_quality", "c4", "fineweb"]}
RULES["c4"] = {"terminal_punctuation": False}
DATA_STAGES = ("ingest", "filter", "dedup", "shard")


def records(path):
    with gzip.open(path) as file:
        return list(map(json.loads, file))


def write(path, texts):
    """Returns the megabytes of text."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts))
    return sum(len(text.encode()) for text in texts) / 1e6


def write_warc(path, pages):
    with path.open("wb") as file:
        for number, page in enumerate(pages):
            block = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + page["html"].encode()
            head = (
                f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Record-ID: <urn:{number}>\r\n"
                f"WARC-Target-URI: {page['url']}\r\n"
                "WARC-Date: 2020-01-01T00:00:00Z\r\nWARC-Identified-Payload-Type: text/html\r\n"
                f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(block)}\r\n\r\n"
            )
            file.write(gzip.compress(head.encode() + block + b"\r\n\r\n", 6))
    return sum(len(page["html"].encode()) for page in pages) / 1e6


def recipe(source, **sections):
    """In a new workspace."""
    path = Path(tempfile.mkdtemp(dir=folder), "recipe.yaml")
    path.write_text(json.dumps({"sources": {"web": str(folder / source)}, **sections}))
    return path


def seconds(source, stages, **sections):
    result = pfm_flows.run(recipe(source, **sections), until=stages[-1])["stages"]
    return sum(result[stage]["seconds"] for stage in stages)


@contextmanager
def warm_ray(cores):
    """Ray on so many cores, whose workers have loaded what they need."""
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(everywhere)[:cores])
    with mock.patch.dict(os.environ, RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": cores})), embedded_ray():
        pfm_flows.run(warm := recipe("warm", filter=FINEWEB, tokenizer={"vocab_size": 8192}), until="shard")
        pfm_flows.export(warm, "tokenizer", folder / "tokenizer")
        yield
    os.sched_setaffinity(0, everywhere)


def beside_peers(python, dolma_python):
    """The peers take minutes, so they read every tenth document, and the pages once instead of five times."""
    pages = records(data / "web/html_gold/scrapinghub.jsonl.gz")
    sizes = {"web.jsonl": write(folder / "web.jsonl", texts), "tenth.jsonl": write(folder / "tenth.jsonl", texts[::10])}
    sizes |= {
        name: write_warc(folder / name, pages * times) for name, times in (("five.warc.gz", 5), ("one.warc.gz", 1))
    }
    write_warc(folder / "warm/pages.warc.gz", pages[:20])
    with warm_ray(1):
        ours = {
            "chain": seconds("web.jsonl", DATA_STAGES, filter=FINEWEB, tokenizer={"from": str(folder / "tokenizer")}),
            "rules": seconds("web.jsonl", ["filter"], filter=RULES),
            "minhash": seconds("web.jsonl", ["dedup"], filter={"preset": "none"}),
            "pii": seconds("web.jsonl", ["filter"], filter={"preset": "none", "pii": "redact"}),
            "warc": seconds("five.warc.gz", ["ingest", "filter"], filter=FINEWEB),
        }
    environment = os.environ | {"LID_MODEL": model_path(), "TOKENIZER": str(folder / "tokenizer/tokenizer.json")}
    for peer in (
        "datatrove:chain --split",
        "datatrove:chain",
        "datatrove:rules --split",
        "dolma:rules",
        "datatrove:minhash --split",
        "rensa:minhash",
        "datatrove:pii",
        "dolma:pii",
        "datatrove:warc --split",
        "datatrove:warc",
    ):
        name, *flags = peer.split()
        our_file, file = ("five.warc.gz", "one.warc.gz") if "warc" in name else ("web.jsonl", "tenth.jsonl")
        command = [
            dolma_python if "dolma" in name else python,
            Path(__file__).with_name("peers.py"),
            name,
            folder / file,
        ]
        done = subprocess.run([*command, *flags], env=environment, stdout=subprocess.PIPE, check=True)
        rate, our_rate = sizes[file] / float(done.stdout.split()[-1]), sizes[our_file] / ours[name.partition(":")[2]]
        print(f"| {peer} | pfm {our_rate:.1f} MB/s | {rate:.2f} MB/s | {our_rate / rate:.1f}x |", flush=True)


def command(title, path, *options):
    """A whole `pfm run`, with the peak memory of the driver and of the largest worker."""
    started, peaks = time.monotonic(), {"driver": 0, "worker": 0}
    arguments = [sys.executable, "-m", "pfm_flows", "run", path, "--until", "dedup", *options]
    run = psutil.Popen(arguments, stdout=subprocess.DEVNULL)
    while run.poll() is None:
        with suppress(psutil.Error):
            peaks["driver"] = max(peaks["driver"], run.memory_info().rss)
            workers = [child.memory_info().rss for child in run.children(True) if child.name().startswith("ray::")]
            peaks["worker"] = max(peaks["worker"], *workers, 0)
        time.sleep(0.5)
    assert run.returncode == 0
    memory = " | ".join(f"{name} {peak / 1e6:.0f} MB" for name, peak in peaks.items())
    print(f"| {title} | {time.monotonic() - started:.0f} s | {memory} |", flush=True)


def scaling():
    """On files of 20 MB, whose documents are distinct: each joins passages from four real ones."""
    passages, rng = [text[:1500].rpartition(". ")[0] + "." for text in texts if len(text) > 1500], random.Random(0)
    for name in [*(f"large/{n}" for n in range(100)), *(f"small/{n}" for n in range(10)), "extra"]:
        write(folder / f"{name}.jsonl", ["\n".join(rng.sample(passages, 4)) for _ in range(4000)])
    for cores in (1, 2):
        with warm_ray(cores):
            print(f"| 200 MB, stages alone, {cores} core | {seconds('small', DATA_STAGES[:3], filter=FINEWEB):.1f} s |")
    write(folder / "tiny.jsonl", texts[:20])
    command("20 documents", recipe("tiny.jsonl", filter=FINEWEB))
    command("200 MB", recipe("small", filter=FINEWEB))
    command("2 GB", large := recipe("large", filter=FINEWEB))
    command("2 GB, another threshold", large, "--set", "filter.thresholds.gopher_alphabetic_words=0.82")
    (folder / "extra.jsonl").rename(folder / "large/extra.jsonl")
    command("2 GB, 1% more files", large)


data = Path(sys.argv[1])
texts = [record["text"] for path in sorted(data.glob("corpus/web_*")) for record in records(path)]
with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    for number in range(4):
        write(folder / f"warm/{number}.jsonl", texts[number::40])
    {"peers": beside_peers, "scale": scaling}[sys.argv[2]](*sys.argv[3:])
