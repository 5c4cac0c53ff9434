"""Print the recipe reference, from the settings' own descriptions."""

import json
from datetime import timedelta

from pfm_core.corpus.settings import C4, Dedup, Exclude, Filter, Quality, Source
from pfm_core.models.settings import Shape
from pfm_core.objectives.settings import Objective
from pfm_core.tasks.settings import Evaluate, TaskFile
from pfm_core.training.settings import Finetune, Phase, Pretrain, Training
from pfm_flows.recipe import Cluster, Recipe, Tokenizer

INTRODUCTION = """\
# The recipe

<!-- Written by `make docs`. Change the settings' docstrings instead. -->

A recipe is a YAML file. Only `sources` is required, and `pfm plan` shows what is chosen for the rest. Relative paths
start at the recipe. A count can be written as `20M`, `20000k`, `2e7` or `20_000_000`."""

# A title, its settings, and the base classes whose keys have a section of their own.
SECTIONS = [
    ("Top level", Recipe, ()),
    ("`cluster`", Cluster, ()),
    ("`sources.NAME`", Source, ()),
    ("`filter`", Filter, ()),
    ("`filter.c4`", C4, ()),
    ("`filter.quality`", Quality, ()),
    ("`dedup`", Dedup, ()),
    ("`exclude`", Exclude, ()),
    ("`tokenizer`", Tokenizer, ()),
    ("`pretrain`", Pretrain, (Training,)),
    ("`pretrain.model`", Shape, ()),
    ("`pretrain.objective`", Objective, ()),
    ("`pretrain.phases`", Phase, ()),
    ("`finetune.NAME`", Finetune, (Training, TaskFile)),
    ("`evaluate.NAME`", Evaluate, (TaskFile,)),
    ("Also in `pretrain` and `finetune.NAME`", Training, ()),
    ("Also in `finetune.NAME` and `evaluate.NAME`", TaskFile, ()),
]


def default(field):
    if field.is_required():
        return "required"
    if isinstance(field.default, timedelta):
        return f"`{field.default.seconds // 60}m`"
    return "" if field.default in (None, {}, [], Shape()) else "`" + json.dumps(field.default).strip('"') + "`"


print(INTRODUCTION)
for title, settings, bases in SECTIONS:
    print(f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for name, field in settings.model_fields.items():
        if field.description and not any(name in base.model_fields for base in bases):
            print(f"| `{field.alias or name}` | {default(field)} | {' '.join(field.description.split())} |")
