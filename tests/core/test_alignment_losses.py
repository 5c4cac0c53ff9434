"""The loss and gradient of a step in mid-run, against the papers' formulas on `transformers`, and against TRL."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import pfm_core
from core import chats, finetunes
from core.chats import WATCHED, message
from core.groups import gradients_of, launch, losses
from pfm_core.models.naming import stored_tensors
from samples import read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

USUAL = {"start": "llama", "steps": WATCHED, "validation": 0, "watched": True, "learning_rate": 0.005, "batch_size": 5}
ONLINE = {"train": "prompts.jsonl", "reward": "rewards.py:vowels", "updates": 2, "beta": 0.3, "max_tokens": 12}
ONLINE |= {"stop": ["e"], "max_kl": 1000, "batch_size": 3}
METHODS = {
    "sft": {},
    "reward": {"train": "pairs.jsonl"},
    "dpo": {"train": "pairs.jsonl", "beta": 0.2, "learning_rate": 0.001},
    "ppo": ONLINE | {"samples": 2},
    "grpo": ONLINE | {"samples": 4},
}
LAYOUTS = {"alone": (1, {}), "zero2": (2, {"zero": 2, "micro_batch": 2}), "zero3": (2, {"zero": 3, "micro_batch": 1})}


def write_examples(root):
    chats.write_files(root, count=5)
    turns = [
        ("system", "Be warm."),
        ("user", "A mill?"),
        ("assistant", "A warm mill."),
        ("user", "And"),
        ("assistant", "No."),
    ]
    write_jsonl(
        root / "sft.jsonl",
        [{"messages": [message(*each) for each in turns[cut]]} for cut in map(slice, (0, 0, 1, 1, 3), (3, 5, 3, 5, 5))],
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("losses")
    finetunes.write_start(root / "llama", "llama", context=160)
    write_examples(root)
    for world in (1, 2):
        layouts = {name: each for name, (size, each) in LAYOUTS.items() if size == world}
        launch(
            root,
            world,
            {
                f"{task}-{name}": USUAL | own | each | {"task": task}
                for task, own in METHODS.items()
                for name, each in layouts.items()
            },
        )
    return root


class Run:
    def __init__(self, root, task, layout):
        self.root, self.folder, self.task = root, root / f"{task}-{layout}", task
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        self.stored = list(stored_tensors(pfm_core.load(self.folder).architecture))

    def model(self, step):
        """As it was before that step, with any value head."""
        weights = {
            key.removeprefix("model."): each
            for key, each in load_file(self.folder / f"before-{step}.safetensors").items()
        }
        kind = "AutoModelForSequenceClassification" if self.task == "reward" else "AutoModelForCausalLM"
        model = getattr(transformers, kind).from_pretrained(self.folder)
        model.load_state_dict({each.name: each.join(weights.__getitem__) for each in self.stored}, strict=False)
        if self.task == "ppo":
            model.value = torch.nn.Linear(32, 1)
            model.value.load_state_dict({name: weights[f"value.{name}"] for name in ("weight", "bias")})
        return model

    def check(self, model, loss, slack=1):
        loss.backward()
        shapes = load_file(self.folder / "before-1.safetensors")
        ours = gradients_of(self.folder, {name.removeprefix("model."): each for name, each in shapes.items()})
        found = {each.name: each.join(ours.__getitem__) for each in self.stored} | ours
        assert losses(self.folder)[WATCHED] == pytest.approx(loss.item(), abs=1e-4 * slack, rel=1e-4 * slack)
        for name, each in model.named_parameters():
            assert (found[name] - each.grad).norm() < 2e-3 * slack * each.grad.norm(), name

    def ids(self, messages, prompt=False):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]

    def pairs(self):
        return [
            {"prompt": [message("user", each["prompt"])]}
            | {side: [message("assistant", each[side])] for side in ("chosen", "rejected")}
            for each in read_jsonl(self.root / "pairs.jsonl")
        ]

    def episodes(self, number):
        """A round's prompts, replies and rewards."""
        bonuses = {
            tuple(self.tokenizer.encode(each["prompt"])): each["bonus"]
            for each in read_jsonl(self.root / "prompts.jsonl")
        }
        prompts, replies = zip(*read_jsonl(self.folder / "rounds.jsonl")[number], strict=True)
        texts = [
            self.tokenizer.decode([t for t in each if t != self.tokenizer.eos_token_id]).partition("e")[0]
            for each in replies
        ]
        rewards = [sum(map(text.count, "aiou")) + bonuses[tuple(ids)] for ids, text in zip(prompts, texts, strict=True)]
        assert len(set(map(len, replies))) > 1
        return prompts, replies, torch.tensor(rewards).float()


def log_chances(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply]


def values(model, prompt, reply):
    states = model.model(torch.tensor([prompt + reply])).last_hidden_state[0, len(prompt) - 1 : -1]
    return model.value(F.layer_norm(states, [32]))[:, 0]


def clipped(ratio, advantage):
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def sft(run, model):
    logs = []
    for messages in (each["messages"] for each in read_jsonl(run.root / "sft.jsonl")):
        for place in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
            reply = [*run.tokenizer.encode(messages[place]["content"]), run.tokenizer.eos_token_id]
            logs.append(log_chances(model, run.ids(messages[:place], prompt=True), reply))
    return -torch.cat(logs).mean()


def reward(run, model):
    def score(messages):
        return model(torch.tensor([run.ids(messages)])).logits[0, 0]

    gaps = [score(each["prompt"] + each["chosen"]) - score(each["prompt"] + each["rejected"]) for each in run.pairs()]
    return -torch.stack(gaps).sigmoid().log().mean()


def dpo(run, model):
    first = run.model(1).requires_grad_(False)

    def log_ratio(pair, side):
        ids = (
            run.ids(pair["prompt"], True),
            [*run.tokenizer.encode(pair[side][0]["content"]), run.tokenizer.eos_token_id],
        )
        return log_chances(model, *ids).sum() - log_chances(first, *ids).sum()

    margins = torch.stack([0.2 * log_ratio(each, "chosen") - 0.2 * log_ratio(each, "rejected") for each in run.pairs()])
    return -margins.sigmoid().log().mean()


def ppo(run, model):
    first, old = (run.model(step).requires_grad_(False) for step in (1, WATCHED - 1))
    (prompts, replies, rewards), earliest, tokens = run.episodes(1), run.episodes(0)[2], []
    for *ids, score in zip(prompts, replies, (rewards - earliest.mean()) / earliest.std(correction=0), strict=True):
        logs, worth, advantage = log_chances(old, *ids), [*values(old, *ids), 0], 0
        earned = -0.3 * (logs - log_chances(first, *ids))
        earned[-1] += score
        ratios, guesses = (log_chances(model, *ids) - logs).exp(), values(model, *ids)
        for t in reversed(range(len(logs))):
            advantage = earned[t] + worth[t + 1] - worth[t] + 0.95 * advantage
            tokens.append((ratios[t], advantage, guesses[t], advantage + worth[t]))
    ratios, advantages, guesses, returns = map(torch.stack, zip(*tokens, strict=True))
    advantages = (advantages.detach() - advantages.mean().item()) / advantages.std(correction=0).item()
    assert 0.05 < (clipped(ratios, advantages) != -ratios * advantages).float().mean() < 0.95
    return clipped(ratios, advantages).mean() + 0.1 * ((guesses - returns.detach()) ** 2).mean() / 2


def group_advantages(rewards):
    return torch.cat([(each - each.mean()) / (each.std() + 1e-4) for each in rewards.split(4)])


def grpo(run, model):
    first, old = (run.model(step).requires_grad_(False) for step in (1, WATCHED - 1))
    (prompts, replies, rewards), terms = run.episodes(1), []
    for *ids, advantage in zip(prompts, replies, group_advantages(rewards), strict=True):
        now, before, at_first = (log_chances(each, *ids).exp() for each in (model, old, first))
        terms.append((clipped(now / before, advantage) + 0.3 * (at_first / now - (at_first / now).log() - 1)).mean())
    return torch.stack(terms).mean()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("formula", [sft, reward, dpo, ppo, grpo])
def test_a_step_follows_the_paper(runs, formula, layout):
    run = Run(runs, formula.__name__, layout)
    run.check(model := run.model(WATCHED), formula(run, model))


def _grpo_batch(run):
    prompts, replies, rewards = run.episodes(1)
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    batch = {"advantages": group_advantages(rewards)}
    for name, texts, side in (("prompt", prompts, "left"), ("completion", replies, "right")):
        batch[f"{name}_ids"] = pad(list(map(torch.tensor, texts)), padding_side=side)
        batch[f"{name}_mask"] = pad([torch.ones(len(each), dtype=int) for each in texts], padding_side=side)
    for name, step in (("old", WATCHED - 1), ("ref", 1)):
        model = run.model(step).requires_grad_(False)
        batch[f"{name}_per_token_logps"] = pad([log_chances(model, *ids) for ids in zip(prompts, replies, strict=True)])
    return batch


@pytest.mark.parametrize("layout", ["alone", "zero3"])
@pytest.mark.parametrize("task", ["sft", "reward", "dpo", "grpo"])
def test_a_step_follows_trl(runs, task, layout, tmp_path):
    import datasets
    import trl

    run = Run(runs, task, layout)
    model, records, more = run.model(WATCHED), run.pairs(), {}
    options = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    if task == "sft":
        records, options["assistant_only_loss"] = read_jsonl(runs / "sft.jsonl"), True
    elif task == "dpo":  # as texts, or TRL would also score the line break after the end of the turn
        render = functools.partial(run.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        records = [
            each | {"prompt": render([message("user", each["prompt"])])} for each in read_jsonl(runs / "pairs.jsonl")
        ]
        options["beta"], more["ref_model"] = 0.2, run.model(1)
    elif task == "grpo":
        options |= {"beta": 0.3, "loss_type": "grpo", "use_bias_correction_kl": False, "num_generations": 4}
        more["reward_funcs"] = lambda completions, **_: [0] * len(completions)
    name = task.title() if task == "reward" else task.upper()
    more |= {"args": getattr(trl, f"{name}Config")(**options), "train_dataset": datasets.Dataset.from_list(records)}
    trainer = getattr(trl, f"{name}Trainer")(model.train(), processing_class=run.tokenizer, **more)
    trainer.current_gradient_accumulation_steps = 1
    batch = _grpo_batch(run) if task == "grpo" else trainer.data_collator(list(trainer.train_dataset))
    run.check(model, trainer.compute_loss(model, batch))
