"""Made-up data, and small things built from it."""

import json
import random
import subprocess
import sys
import time

import numpy as np
import yaml

from pfm_core import storage
from pfm_core.corpus import dedup
from pfm_core.corpus.filters import verdicts as filtering
from pfm_core.corpus.ingest import ingest
from pfm_core.corpus.readers import Span
from pfm_core.corpus.settings import Dedup, Source
from pfm_core.files import one_file
from pfm_core.pieces import Piece, read_table

NOUNS = "river baker violin harbour meadow lantern glacier market pilot orchard tunnel comet otter mill".split()  # noqa: SIM905
VERBS = "crosses paints follows repairs watches carries greets measures hides wakes".split()  # noqa: SIM905
MOODS = {"good": ["bright", "gentle", "cheerful", "warm"], "bad": ["gloomy", "bitter", "broken", "cold"]}

TINY_MODEL = {"layers": 1, "width": 32, "heads": 2, "context": 32}


def sentence(rng, mood):
    return f"The {rng.choice(MOODS[mood])} {rng.choice(NOUNS)} {rng.choice(VERBS)} a {rng.choice(NOUNS)}."


def stories(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(sentence(rng, rng.choice(list(MOODS))) for _ in range(rng.randint(3, 12))) for _ in range(count)]


def reviews(count, seed):
    rng = random.Random(seed)
    return [{"text": sentence(rng, mood), "label": mood} for mood in rng.choices(list(MOODS), k=count)]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in records))
    return path


def read_jsonl(path):
    with open(path, "rb") as file:
        return [json.loads(line) for line in file]


def write_recipe(folder, **sections):
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(sections, sort_keys=False))
    return path


def pfm(*arguments, **options):
    command = [sys.executable, "-m", "pfm_flows", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def states(result):
    return {name: stage["state"] for name, stage in result["stages"].items()}


def curated(store, folder, parts, settings=None, partitions=2, limit=0):
    """Ingest and deduplicate without Ray: a piece, in a group of its own, for each list of texts."""
    settings, groups, starts = settings or Dedup(), [], [0]
    for number, texts in enumerate(parts):
        file = one_file(str(write_jsonl(folder / f"{number}.jsonl", texts)))
        [made] = ingest(store, [Span(file)], Source(path="."))["pieces"]
        verdicts = filtering.judge(store, [filtering.measure(store, made["documents"], "junk", {})], {})["verdicts"]
        member = (Piece("source", **made, verdicts=verdicts), dedup.store_signatures(store, made["documents"]))
        groups.append(dedup.Group(store, [member], starts[-1]))
        starts.append(starts[-1] + made["rows"])
    entries = [dedup.bucket(group, settings, partitions) for group in groups]
    pairs = [dedup.pair(*partition) for partition in zip(*entries, strict=True)]
    wanted = dedup.candidates(*pairs)
    resolved = dedup.resolve(
        settings, limit, wanted, pairs, [dedup.gather(group, wanted, settings.keep) for group in groups]
    )
    names = [group.pieces[0][0].documents for group in groups]
    pieces = []
    for group, name in zip(groups, names, strict=True):
        [receipt] = dedup.decide(group, limit, resolved, np.array(starts), names)
        rows = group.pieces[0][0].rows
        pieces.append(Piece("source", name, rows, receipt["kept"], receipt["kept_bytes"], receipt["verdicts"]))
    return pieces


def wait_for(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def logged_steps(recipe):
    return sum(log.read_bytes().count(b"\n") for log in recipe.parent.glob("workspace/pretrain/*/metrics.jsonl"))


def change(recipe, **sections):
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | sections, sort_keys=False))


def ran(result):
    return [name for name, state in states(result).items() if state == "ran"]


def gibberish(count):
    """Text that passes the filter, and teaches a model nothing."""
    rng = random.Random(0)
    return [" ".join("".join(rng.choices("qxzjkvwy", k=5)) for _ in range(40)) for _ in range(count)]


def stored_text(workspace, tokenizer):
    """All that can be read in a workspace: its files, their tables, and their tokens."""
    found = []
    for path, size in storage.sizes(workspace).items():
        if path.endswith(".parquet"):
            rows = read_table(f"{workspace}/{path}").to_pylist()
            found += [tokenizer.decode(row["tokens"]) if path.startswith("pieces/shards") else str(row) for row in rows]
        elif size:
            found.append(storage.read(f"{workspace}/{path}").decode(errors="replace"))
    return "\n".join(found)


SCRIPT = "<script>document.title='broken'</script><img src=x onerror=alert(1)>"
_PRIVATE = f"Zebulon hides a quince in the cellar. {' '.join(stories(6, seed=77))}"
# A document, and two duplicates of it.
TAKEN_DOWN = {"private": _PRIVATE, "copy": _PRIVATE, "near": f"{_PRIVATE} Write to z@example.org."}
