import shutil

import pytest

import pfm_flows
from samples import SCRIPT, TAKEN_DOWN, TINY_MODEL, reviews, stories, write_jsonl, write_recipe


@pytest.fixture(scope="session")
def first_week(engines, tmp_path_factory):
    """A recipe that continues on new data, with its first model in production; and that run's result."""
    folder = tmp_path_factory.mktemp("weekly")
    pages = [{"id": f"a{n}", "url": f"https://site{n % 50}.example/{n}", "text": t} for n, t in enumerate(stories(400))]
    pages += [{"id": name, "url": "https://www.gone.example/x", "text": text} for name, text in TAKEN_DOWN.items()]
    pages[-1]["url"] = pages[-2]["url"] = "https://mirror.example/"
    write_jsonl(folder / "crawl/1.jsonl", [*pages, {"id": SCRIPT, "text": SCRIPT * 100}])
    write_jsonl(folder / "train.jsonl", reviews(200, seed=1))
    write_jsonl(folder / "dev.jsonl", reviews(60, seed=2))
    recipe = write_recipe(
        folder,
        name="weekly",
        sources={"web": "crawl"},
        filter={"pii": "redact"},
        tokenizer={"vocab_size": 380},
        pretrain={"model": TINY_MODEL, "tokens": "48k", "batch_tokens": 512},
        evaluate={"prose": {"task": "perplexity", "data": "dev.jsonl"}},
        promote=["prose.bits_per_byte < 3", "pretrain.bits_per_byte <= production + 10%"],
        on_new_data="continue",
    )
    return recipe, pfm_flows.run(recipe)


@pytest.fixture
def weekly(first_week, tmp_path):
    """That recipe and its workspace, moved to where a test may change them."""
    return shutil.copytree(first_week[0].parent, tmp_path / "moved") / "recipe.yaml"
