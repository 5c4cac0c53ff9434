import subprocess
import sys
from pathlib import Path

import pytest

from pfm_core.errors import Mistake
from pfm_flows.recipe_file import load_recipe
from pfm_flows.starters import STARTERS

ROOT = Path(__file__).parents[2]


def load(folder, text, overrides=()):
    (folder / "my news.yaml").write_text(f"sources: {{web: data}}\n{text}")
    return load_recipe(folder / "my news.yaml", overrides)


def test_paths_start_at_the_recipe(tmp_path):
    recipe = load(tmp_path, "")
    assert (recipe.name, recipe.workspace) == ("my-news", str(tmp_path / "workspace"))
    assert recipe.sources["web"].path == str(tmp_path / "data")


@pytest.mark.parametrize("count", ["20M", "20000k", "2e7", "2.0e+7", "20_000_000", "0.02B"])
def test_ways_to_write_a_count(tmp_path, count):
    assert load(tmp_path, f"pretrain: {{tokens: {count}}}").pretrain.tokens == 20_000_000


def test_overrides(tmp_path):
    overrides = [
        "pretrain.learning_rate=3e-4",
        "sources.web.weight=2",
        "sources.more=*.txt",
        "pretrain.checkpoint_every=2m",
    ]
    recipe = load(tmp_path, "pretrain: {tokens: 1k}", overrides)
    assert (recipe.pretrain.learning_rate, recipe.pretrain.tokens) == (3e-4, 1000)
    assert (recipe.sources["web"].weight, recipe.sources["more"].path) == (2, f"{tmp_path}/*.txt")
    assert recipe.pretrain.checkpoint_every.total_seconds() == 120
    with pytest.raises(Mistake, match=r"--set: pretrain\.zer: unknown key\. Did you mean 'zero'"):
        load(tmp_path, "", ["pretrain.zer=1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pretrain:\n  model:\n    widht: 64", ":4: pretrain.model.widht: unknown key. Did you mean 'width'"),
        ("pretrain:\n  zero: 4", ":3: pretrain.zero: should be 0, 1, 2 or 3, not 4"),
        ("pretrain: {tokens: lots}", "'lots' is not a count"),
        ("pretrain: {tokens: -5}", "greater than 0"),
        ("pretrain: {checkpoint_every: soon}", "neither a number of steps nor a time"),
        ("pretrain: {model: {width: 100, heads: 3}}", "must be a multiple of heads"),
        ("pretrain: {model: {family: lama}}", "Did you mean 'llama'"),
        ("pretrain: {model: {context: 256}, batch_tokens: 100}", "less than the context"),
        ("pretrain: {from: gpt2, model: {layers: 2}}", "leave out model.layers"),
        ("seed: 1\nseed: 2", ":3: seed: already set on line 2"),
        ("seed: [1", "not valid YAML"),
        ("finetune: {../up: {task: classify, train: a.csv}}", "cannot be a name"),
        ("finetune: {a: {task: classify}}", "finetune.a.train: is missing"),
        ("finetune: {a: {task: classify, train: a.csv, columns: {lable: y}}}", "Did you mean 'label'"),
        ("evaluate:\n  a: {task: classify, data: a.csv, of: b}", ":3: evaluate.a.of: there is no model 'b'"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place(tmp_path, text, message):
    with pytest.raises(Mistake) as raised:
        load(tmp_path, text)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("starter", STARTERS.values(), ids=STARTERS)
def test_starters_are_valid(starter):
    assert (recipe := load_recipe(starter)).sources or recipe.finetune


def test_the_reference_is_current():
    made = subprocess.run([sys.executable, ROOT / "docs/make_reference.py"], capture_output=True, text=True, check=True)
    assert made.stdout == (ROOT / "docs/recipe.md").read_text(), "run `make docs`"
