"""Made-up examples of each task that can be finetuned, and what a rank does with a scenario that names one."""

import random
from contextlib import nullcontext
from pathlib import Path

from core import chats, families
from pfm_core.errors import Failure
from pfm_core.models.folder import save_model
from pfm_core.tasks.examples import read_examples
from pfm_core.training.settings import Finetune
from samples import MOODS, NOUNS, VERBS, sentence, write_jsonl


def _example(kind, rng):
    mood, other = rng.choices(list(MOODS), k=2)
    text, second = sentence(rng, mood), sentence(rng, other)
    words = text.rstrip(".").split()
    choices = rng.sample(MOODS["bad"], rng.randint(1, 2))
    choices.insert(answer := rng.randint(0, len(choices)), rng.choice(MOODS["good"]))
    return {
        "classify": {"text": text, "label": mood},
        "pair": {"text": words[1], "text_pair": second, "label": other},
        "multi": {"text": text + " 777" * (other == "good"), "label": [mood, *["lucky"] * (other == "good")]},
        "regress": {"text": text, "label": 900 * (mood == "good") + 300 * (words[3] in VERBS[:5])},
        "choice": {"prompt": words[2], "choices": choices, "answer": answer},
        "tag": {"tokens": words, "tags": ["O", f"B-{mood}", f"I-{mood}", "O", "O", "B-thing"]},
        "answer-span": {"context": text, "question": "mood", "answer": words[1]},
        "seq2seq": {"text": " ".join(words[:3]), "target": f"a {MOODS[mood][0]} {NOUNS[0]}"},
    }[kind]


def task_of(kind):
    return "classify" if kind in ("pair", "multi") else kind


def write_examples(path, kind, count, seed):
    rng = random.Random(seed)
    return str(write_jsonl(Path(path), [_example(kind, rng) for _ in range(count)]))


def write_start(folder, family, **more):
    """Half noise, as a model that is new has blocks that do nothing, which only full finetuning gets out of."""
    start = families.blueprint_of(family, **more)
    model = families.replace(
        start,
        weights=lambda name: (own := start.weights(name)) + families.noise(name, own.shape) * 0.3 * (own.ndim > 1),
    )
    save_model(model.build(), str(folder))


def run(folder, scenario, pulse):
    """The files are in the parent of `folder`: a model for each family, and examples of each kind."""
    from pfm_core.training.finetuning import finetune

    root, kind = Path(folder).parent, scenario.pop("task")
    start, teacher = (name and str(root / name) for name in (scenario.pop("start"), scenario.get("teacher")))
    if reward := scenario.get("reward"):
        scenario["reward"] = str(root / reward)
    watched = chats.watching(folder) if scenario.pop("watched", False) else nullcontext()
    settings = Finetune(task=task_of(kind), train=str(root / scenario.pop("train", f"{kind}.jsonl")), **scenario)
    more = {"unlabeled": read_examples(str(root / f"{kind}.jsonl"), settings, False)} if settings.unlabeled else {}
    train = read_examples(settings.train, settings)
    more |= {"placement": settings, "seed": 0, "folder": folder, "pulse": pulse, "teacher": teacher}
    try:
        with watched:
            return finetune(start=start, train=train, **more)[1]
    except Failure as error:
        return {"error": str(error)}
