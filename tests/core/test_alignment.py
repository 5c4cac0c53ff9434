"""From a base model to an assistant, in small: each stage learns what it should, on prompts that it has not seen."""

import numpy as np
import pytest
import torch
import transformers

import pfm_core
from core import chats, finetunes
from core.groups import cut_off, launch, stats
from pfm_core.tasks.evaluation import evaluate
from pfm_core.tasks.settings import Evaluate
from samples import MOODS, read_jsonl

pytestmark = pytest.mark.slow

PPO = {"task": "ppo", "start": "sft", "train": "prompts.jsonl", "reward": "reward", "max_tokens": 12, "batch_size": 16}
GRPO = {"task": "grpo", "start": "sft", "train": "sums.jsonl", "max_tokens": 3, "batch_size": 8}
DPO = {"task": "dpo", "start": "sft", "train": "pairs.jsonl", "batch_size": 16, "learning_rate": 0.0005}
CHAIN = {
    "sft": {"task": "sft", "start": "llama", "epochs": 14, "learning_rate": 0.006, "batch_size": 16},
    "reward": {"task": "reward", "start": "sft", "train": "pairs.jsonl", "epochs": 3, "batch_size": 16},
    "encoder": {"task": "reward", "start": "bert", "train": "pairs.jsonl", "learning_rate": 0.004, "batch_size": 16},
    "dpo": DPO,
    "dpo-lora": DPO | {"method": "lora", "learning_rate": 0.002, "beta": 1},
    "ppo": PPO | {"steps": 60, "learning_rate": 0.001},
    "ppo-lora": PPO | {"steps": 60, "learning_rate": 0.002, "method": "lora", "reward": "encoder"},
    "grpo": GRPO | {"steps": 60, "learning_rate": 0.001},
    "runaway": PPO | {"steps": 60, "learning_rate": 0.3, "beta": 0},
}
SHORT = {
    "ppo": PPO | {"steps": 9, "updates": 3, "batch_size": 5, "learning_rate": 0.001, "validation": 0.02},
    "grpo": GRPO | {"steps": 8, "batch_size": 1, "method": "lora"},
    "dpo": DPO | {"steps": 8, "validation": 0.05, "method": "lora"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("alignment")
    for family in ("llama", "bert"):
        finetunes.write_start(root / family, family, context=96)
    chats.write_files(root)
    chats.write_files(root, "-dev", 60)
    scenarios = {name: each | {"checkpoint_every": 1000} for name, each in CHAIN.items()}
    launch(root, 1, scenarios | {f"short-{name}": each for name, each in SHORT.items()})
    return root


def result(runs, models, task, data, **more):
    settings = Evaluate(task=task, data=str(runs / f"{data}-dev.jsonl"), **more)
    return evaluate([str(runs / each) for each in models.split()], settings)[0]


def scores(*arguments, **more):
    return result(*arguments, **more).stats()["metrics"]


def good_share(runs, model):
    """By the words of sampled replies, which no reward model has a part in."""
    replies = result(runs, model, "ppo", "prompts", reward=str(runs / "reward"), max_tokens=12, temperature=1)
    return np.mean([any(word in each["prediction"] for word in MOODS["good"]) for each in replies.predictions])


def test_instruction_tuning_lowers_the_loss_and_teaches_to_stop(runs):
    before, after = (scores(runs, model, "sft", "sft", max_tokens=20) for model in ("llama", "sft"))
    assert after["loss"] < 1 < 5 < before["loss"]
    assert before["stopped"] < 0.2 < 0.95 < after["stopped"]


@pytest.mark.parametrize("name", ["reward", "encoder"])
def test_a_reward_model_ranks_pairs(runs, name):
    assert stats(runs / name)["validation_examples"] > 20
    assert stats(runs / name)["validation"]["metric"] == "accuracy"
    assert min(stats(runs / name)["validation"]["score"], scores(runs, name, "reward", "pairs")["accuracy"]) > 0.9


@pytest.mark.parametrize("name", ["dpo", "ppo", "ppo-lora"])
def test_preferences_change_the_replies(runs, name):
    assert good_share(runs, "sft") + 0.2 < good_share(runs, name)
    assert stats(runs / name).get("kl", 0) < 4


@pytest.mark.parametrize("name", ["dpo", "dpo-lora"])
def test_dpo_makes_the_chosen_reply_the_likelier(runs, name):
    """That is all that it asks. With so small a model's head frozen, both replies become less likely."""
    assert scores(runs, "sft", "dpo", "pairs")["accuracy"] + 0.2 < scores(runs, name, "dpo", "pairs")["accuracy"]


def test_grpo_raises_the_accuracy(runs):
    before, after = (
        scores(runs, model, "generate", "sums", columns={"prompt": "question"}) for model in ("sft", "grpo")
    )
    assert before["accuracy"] < 0.5 < 0.9 < after["accuracy"] == scores(runs, "grpo", "grpo", "sums")["reward"]


def test_a_win_rate_is_the_share_of_better_replies(runs):
    judged = {"reward": str(runs / "reward"), "against": "a rival", "max_tokens": 12, "temperature": 1}
    ours, theirs, same = (
        result(runs, pair, "win-rate", "prompts", **judged) for pair in ("ppo sft", "sft ppo", "sft sft")
    )
    assert ours.metrics["win_rate"].value == pytest.approx(1 - theirs.metrics["win_rate"].value)
    assert ours.metrics["win_rate"].value > 0.6 > same.metrics["win_rate"].value == 0.5

    judge = transformers.pipeline("text-classification", runs / "reward", function_to_apply="none")
    for row in list(ours.rows())[:5]:
        whole = [*row["prompt"], chats.message("assistant", row["rival_prediction"])]
        text = judge.tokenizer.apply_chat_template(whole, tokenize=False)
        assert judge(text)[0]["score"] == pytest.approx(row["rival_reward"], abs=1e-3)


def test_a_run_ends_when_its_kl_runs_away(runs):
    last = read_jsonl(runs / "runaway/metrics.jsonl")[-1]
    assert (
        f"The KL ran away: at step {last['step']} a reply is {last['kl']:.3g} nats" in stats(runs / "runaway")["error"]
    )
    assert last["step"] < 20
    assert not (runs / "runaway/model.safetensors").exists()


def test_an_adapter_gives_the_merged_model_in_peft(runs):
    import peft

    base, ids = transformers.AutoModelForCausalLM.from_pretrained(runs / "sft"), torch.arange(30, 50)[None]
    theirs = peft.PeftModel.from_pretrained(base, runs / "ppo-lora/adapter")
    torch.testing.assert_close(theirs(ids).logits, pfm_core.load(runs / "ppo-lora")(ids), atol=1e-4, rtol=0)


@pytest.mark.lengthy
def test_runs_resume_on_two_ranks_as_they_would_have_gone_on(runs):
    for name in SHORT:
        cut_off(runs / f"short-{name}", runs / f"moved-{name}")
    scenarios = {f"moved-{name}": each | {"zero": 3} for name, each in SHORT.items()}
    launch(runs, 2, scenarios | {f"two-{name}": each | {"zero": 3} for name, each in SHORT.items()})
    for name in SHORT:
        assert stats(runs / f"moved-{name}")["resumed_from_step"] == 6
        expected, *others = (read_jsonl(runs / f"{kind}-{name}/metrics.jsonl") for kind in ("short", "moved", "two"))
        for key in {"loss", "tokens", "reward", "kl"} & expected[-1].keys():
            for log in others:
                assert [each[key] for each in log] == pytest.approx([each[key] for each in expected], abs=2e-3), name
