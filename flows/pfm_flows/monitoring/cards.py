"""Model cards: the `README.md` in each model's folder."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import yaml

from pfm_core import storage
from pfm_core.models.families import FAMILIES
from pfm_core.models.origin import read_architecture
from pfm_flows.monitoring import tables
from pfm_flows.production import is_model
from pfm_flows.recipe import Recipe
from pfm_flows.stages.stage import CARD
from pfm_flows.summary import amount, duration
from pfm_flows.workspace import Artifact

_PLACEMENT = ("device", "workers", "zero", "precision", "restarts")


def write_cards(recipe: Recipe, steps: tables.Steps, again: bool) -> None:
    """A card is written `again` when its model may have new scores. It is no part of the model's digest."""
    for name, step in steps.items():
        if is_model(name) and step.artifact and (again or CARD not in storage.names(step.artifact.path)):
            card = "\n\n".join(_parts(recipe, steps, name, step.artifact))
            storage.write(f"{step.artifact.path}/{CARD}", f"{card}\n".encode())


def _parts(recipe: Recipe, steps: tables.Steps, name: str, model: Artifact) -> Iterator[str]:
    stats = model.stats
    library = "transformers" if FAMILIES[read_architecture(model.path).family].modules else "pfm"
    yield f"---\nlibrary_name: {library}\ntags: [pfm]\n---"
    yield f"# {tables.escaped(recipe.name)}: {tables.escaped(name)}"
    if "from" in stats:
        yield f"Taken as it is from {tables.escaped(_last_part(stats['from']))}."
    else:
        yield f"A model of {amount(stats['parameters'])} parameters, trained with pfm {version('pfm')}."
        yield "## Data"
        yield from _data(recipe, steps, name, stats)
        yield "## Settings"
        deciding = ["filter", "dedup", "tokenizer", name] if name == "pretrain" else [name]
        settings = {each: steps[each].identity["settings"] for each in deciding}
        if "filter" in settings:
            settings["filter"] = steps["filter"].stage.forecast({})  # without its lists, which name what was blocked
        yield tables.fenced(
            yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None).strip()
        )
        yield "## Compute"
        compute: dict[str, str] = {key: f"{stats[key]:,}" for key in ("tokens", "steps") if key in stats}
        compute["time"] = duration(stats["train_seconds"])
        compute |= {"FLOPs": f"{stats['flops']:.2g}"} if "flops" in stats else {}
        yield tables.markdown([compute | {key: str(stats[key]) for key in _PLACEMENT if key in stats}])

    yield "## Scores"
    about = {
        key: step
        for key, step in steps.items()
        if key == name or (key.startswith("evaluate.") and name == step.stage.needs[0])
    }
    rows = [{"Score": score, "Value": f"{value:.4g}"} for score, value in tables.scores_of(about)]
    yield tables.markdown(rows) if rows else "The model has not been evaluated."


def _data(recipe: Recipe, steps: tables.Steps, name: str, stats: dict[str, Any]) -> Iterator[str]:
    if name != "pretrain":
        own = recipe.finetune[name.partition(".")[2]]
        origin, file = map(tables.escaped, (steps[name].stage.needs[0], _last_part(own.train)))
        yield f"Finetuned from the recipe's {origin} model, on the {stats['examples']:,} examples in {file}."
        return
    if start := stats["continued_from"] or recipe.pretrain.origin:
        yield f"Trained on from the model {tables.escaped(_last_part(start))}, whose data it has seen too."
    passes = ", ".join(f"{epochs:g} over {source}" for source, epochs in stats["epochs"].items())
    yield f"Passes in this training: {tables.escaped(passes)}."
    yield tables.markdown(tables.funnel(steps))


def _last_part(location: str) -> str:
    """A card gets published, so it names no folders or buckets."""
    is_hub_name = storage.is_local(location) and not location.startswith("/")
    return location if is_hub_name else location.partition("?")[0].rpartition("/")[2]
