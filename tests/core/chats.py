"""Made-up conversations, and a record of what a rank does with them."""

import random
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from safetensors.torch import save_file

from samples import MOODS, NOUNS, VERBS, write_jsonl

WATCHED = 4  # the step whose gradient is recorded
REWARDS = """
def vowels(reply, record):
    return sum(map(reply.count, "aeiou")) + record["bonus"]
"""


def message(role, content):
    return {"role": role, "content": content}


def _reply(rng, noun, mood):
    return f"A {rng.choice(MOODS[mood])} {noun}."


def write_files(folder, suffix="", count=320):
    """The files with a `suffix` have prompts of their own."""
    rng, records = random.Random(0), {name: [] for name in ("sft", "pairs", "prompts", "sums")}
    for _ in range(count):
        noun, verb, (a, b) = rng.choice(NOUNS), rng.choice(VERBS), rng.choices(range(1, 3), k=2)
        while (len(noun + verb) % 4 == 0) != bool(suffix):
            noun, verb = rng.choice(NOUNS), rng.choice(VERBS)
        prompt, sum_ = f"The {noun} {verb}", f"{noun} {verb} {a}+{b}"
        records["sft"] += [
            {"instruction": prompt, "output": _reply(rng, noun, rng.choice(list(MOODS)))},
            {"messages": [message("user", sum_), message("assistant", rng.choice(["0", "0", str(a + b)]))]},
        ]
        sides = {"chosen": _reply(rng, noun, "good"), "rejected": _reply(rng, noun, "bad")}
        records["pairs"].append({"prompt": prompt, **sides})
        records["prompts"].append({"prompt": prompt, "bonus": len(noun)})
        records["sums"].append({"question": sum_, "answer": a + b})
    for name, each in records.items():
        write_jsonl(folder / f"{name}{suffix}.jsonl", each)
    (folder / "rewards.py").write_text(REWARDS)


@contextmanager
def watching(folder):
    """Store the weights before each step, the `WATCHED` step's gradient, and each round's replies."""
    from core.ranks import record_gradients
    from pfm_core.objectives.policy import Policy
    from pfm_core.training.loop import Trainer

    train, learn_from, rounds = Trainer.train, Policy.learn_from, []

    def watched_train(trainer):
        engine, usual = trainer.engine, trainer.engine.step

        def step(batches, loss_of, number, beat):
            weights = {name: engine.gather(name).cpu() for name in engine.parameters}
            if dist.get_rank() == 0:
                save_file(weights, f"{folder}/before-{number}.safetensors")
            return usual(batches, loss_of, number, beat)

        engine.step = step
        record_gradients(trainer, folder, WATCHED)
        return train(trainer)

    def watched_round(policy, episodes):
        rounds.append(
            [[each.reading.ids[: len(each.reading) - len(each.logs) + 1], each.reading.targets] for each in episodes]
        )
        if dist.get_rank() == 0:
            write_jsonl(Path(folder, "rounds.jsonl"), rounds)
        learn_from(policy, episodes)

    with mock.patch.object(Trainer, "train", watched_train), mock.patch.object(Policy, "learn_from", watched_round):
        yield
