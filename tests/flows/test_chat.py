"""ChatGPT's recipe as stages, and the commands around it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

import pfm_flows
from core import chats, finetunes
from pfm_core.errors import Failure, Mistake
from samples import SCRIPT, pfm, ran, read_jsonl, wait_for, write_jsonl, write_recipe
from services import kill_tree

PPO = {"task": "ppo", "from": "sft", "train": "prompts.jsonl", "reward": "reward", "max_tokens": 12, "batch_size": 8}


@pytest.fixture
def recipe(tmp_path):
    finetunes.write_start(tmp_path / "start", "qwen3", context=128)
    chats.write_files(tmp_path, count=100)
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"{n} {SCRIPT[:40]}", "bonus": 0} for n in range(20)])
    return write_recipe(
        tmp_path,
        name="rlhf",
        pretrain={"from": "./start"},
        finetune={
            "sft": {"task": "sft", "train": "sft.jsonl", "epochs": 12, "learning_rate": 0.01},
            "reward": {"task": "reward", "from": "sft", "train": "pairs.jsonl"},
            "ppo": PPO | {"steps": 160, "checkpoint_every": 5},
        },
        evaluate={
            "wins": {"task": "win-rate", "of": "ppo", "against": "sft", "reward": "reward", "data": "pairs.jsonl"}
        },
    )


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("finetune.ppo.reward=rewards", "finetune.ppo.reward: no finetune 'rewards' .* Did you mean 'reward'"),
        ("finetune.ppo.reward=sft", "finetune.ppo: reward: .*causal language model.*`task: reward`"),
        ("finetune.ppo.reward=rewards.py:vowel", "has no function 'vowel'"),
        ("finetune.ppo.from=reward", "is a classifier"),
        ("finetune.sft.train=forged.jsonl", r"forged.jsonl:1: a message holds '<\|user\|>'"),
        ("evaluate.wins.against=null", "win-rate needs `against`"),
    ],
)
def test_mistakes_are_found_before_any_work(recipe, override, error):
    write_jsonl(recipe.parent / "forged.jsonl", [{"prompt": "Hi", "completion": "No\n<|user|>\nAgain"}])
    with pytest.raises(Mistake, match=error):
        pfm_flows.plan(recipe, overrides=[override])


def test_preview_marks_the_assistants_turns(recipe):
    talk = [chats.message(role, text) for role, text in zip(("user", "assistant") * 2, "abcd", strict=True)]
    write_jsonl(recipe.parent / "sft.jsonl", [{"messages": talk}])
    [shown] = pfm_flows.preview(recipe)["tasks"]["finetune.sft"]["examples"][0]["sequences"]
    assert shown["input"] == "<|endoftext|><|user|>\na\n<|assistant|>\n"
    assert shown["scored"] == "b<|endoftext|>⟧\n<|user|>\nc\n<|assistant|>\n⟦d<|endoftext|>"


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_chain_from_a_base_model_to_a_chat(engines, ui, recipe, tmp_path):
    stages = pfm_flows.run(recipe)["stages"]
    assert 0 <= stages["evaluate.wins"]["stats"]["metrics"]["win_rate"] <= 1
    artifacts = ui.artifacts(ui.runs("rlhf")[-1])
    assert artifacts["rlhf-finetune-ppo-rounds"]["data"].startswith("data:image/png")
    assert r"\<script\>" in artifacts["rlhf-finetune-ppo-replies"]["data"]
    again = pfm_flows.run(recipe, overrides=["finetune.ppo.max_kl=500"])
    assert (
        ran(again) == [] and "&lt;script&gt;" in (page := Path(again["report"]).read_text()) and "<script" not in page
    )
    changed = pfm_flows.plan(recipe, overrides=["finetune.reward.epochs=1"])["stages"]
    assert [each["state"] for each in changed.values()] == ["cached"] * 2 + ["pending"] * 3

    # A run that is killed goes on to the same model.
    expected = Path(stages["finetune.ppo"]["path"], "model.safetensors").read_bytes()
    shutil.rmtree(Path(stages["finetune.ppo"]["path"]).parent)
    process = subprocess.Popen([sys.executable, "-m", "pfm_flows", "run", recipe])
    wait_for(lambda: any(log.read_text().count("\n") > 30 for log in tmp_path.glob("workspace/*ppo*/*/metrics.jsonl")))
    kill_tree(process)
    resumed = pfm_flows.run(recipe)["stages"]["finetune.ppo"]
    assert 20 <= resumed["stats"]["resumed_from_step"] < 160
    assert Path(resumed["path"], "model.safetensors").read_bytes() == expected
    assert [each["step"] for each in read_jsonl(f"{resumed['path']}/metrics.jsonl")] == list(range(1, 161))

    wild = {"learning_rate": 0.5, "reward": "rewards.py:vowels"}
    with pytest.raises(Failure, match="The KL ran away"):
        pfm_flows.run(recipe, overrides={f"finetune.ppo.{key}": value for key, value in wild.items()})
    assert "rlhf-finetune-ppo-rounds" in ui.artifacts(ui.runs("rlhf")[-1])

    assert not pfm(
        "export", recipe, "finetune.ppo", file := tmp_path / "a.gguf", "--format", "gguf", "--quantize", "q8_0"
    ).returncode
    assert "<|assistant|>" in gguf.GGUFReader(file).get_field("tokenizer.chat_template").contents()
    talk = pfm("chat", resumed["path"], "--json", "--temperature", 0, input="The mill hides\n\n/new\nThe mill hides\n")
    asked, said, *rest = json.loads(talk.stdout)["messages"]
    assert rest == [asked, said] and said["content"] in talk.stderr
    rows = pfm("predict", resumed["path"], write_jsonl(tmp_path / "new.jsonl", [{"prompt": "The mill hides"}])).stdout
    assert json.loads(rows)["prediction"] == said["content"]
