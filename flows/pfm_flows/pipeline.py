"""The graph of a recipe's stages, and for each whether it is cached and if not, why."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake, suggest
from pfm_core.training import history
from pfm_flows.listing import Listing
from pfm_flows.production import Production
from pfm_flows.recipe import Recipe
from pfm_flows.stages import Inputs, Occasion, Stage, stages_of
from pfm_flows.workspace import Artifact, Workspace, key_of


@dataclass
class Step:
    """Where one stage stands."""

    stage: Stage
    state: str  # ran, cached, pending or failed
    reason: str
    identity: dict[str, Any] = field(default_factory=dict)  # empty while an input is pending
    artifact: Artifact | None = None
    attempt: str | None = None  # the folder in which it would run
    failure: str | None = None  # of an earlier run in that folder
    held: bool = False  # by `on_new_data: data-only`

    @property
    def key(self) -> str:
        return key_of(self.identity)

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.attempt and history.checkpoints(self.attempt))

    def report(self, past_failure: bool = False) -> dict[str, Any]:
        failed = past_failure and self.failure and not self.artifact
        return {
            "state": "failed" if failed else self.state,
            "reason": self.failure if failed else self.reason,
            "path": self.artifact.path if self.artifact else self.attempt,
            "seconds": self.artifact.seconds if self.artifact else None,
            "stats": self.artifact.stats if self.artifact else {},
        }


class Pipeline:
    def __init__(self, recipe: Recipe, listing: Listing, until: str | None, only: str | None) -> None:
        if until and only:
            raise Mistake("Give --until or --only, not both.")
        self.recipe, self.listing, self.workspace = recipe, listing, Workspace(recipe.workspace)
        self.production = Production.of(self.workspace, recipe.name)
        self.stages = {stage.name: stage for stage in stages_of(Occasion(recipe, listing, self.production))}
        self.data_only = recipe.on_new_data == "data-only" and bool(recipe.sources) and not (until or only)
        self.forced = self.named(only) if only else []
        wanted = set(self.named(until) if until else self.stages)
        for stage in reversed(self.stages.values()):
            if stage.name in wanted:
                wanted.update(stage.needs)
        self.targets = self.forced or [name for name in self.stages if name in wanted]

    @property
    def borrowed(self) -> dict[str, str]:
        """The folders of this workspace that the recipe takes a model or tokenizer `from`."""
        origins = {"tokenizer.from": self.recipe.tokenizer.origin, "pretrain.from": self.recipe.pretrain.origin}
        origins |= {f"the filter of {name}": self.recipe.filter_of(name).perplexity for name in self.recipe.sources}
        inside = f"{self.workspace.root}/"
        return {key: url.removeprefix(inside) for key, url in origins.items() if url and url.startswith(inside)}

    def named(self, name: str) -> list[str]:
        """The stage of that name, or for `finetune` and `evaluate` all of that kind."""
        if not (found := [stage for stage in self.stages if name in (stage, stage.partition(".")[0])]):
            raise Mistake(f"There is no stage '{name}'. {suggest(name, self.stages)}")
        return found

    def assess(self, name: str, done: Inputs, force: bool = False) -> Step:
        stage = self.stages[name]
        if not force and (kept := stage.kept()):
            return Step(stage, "cached", f"kept, as on_new_data is {self.recipe.on_new_data}", kept.identity, kept)
        if waiting := [need for need in stage.needs if need not in done]:
            return Step(stage, "pending", f"waits for {waiting[0]}")
        step = Step(stage, "cached", "up to date", identity := stage.identity(done))
        step.artifact, step.attempt = self.workspace.attempts(name, step.key)
        if step.artifact and not force:
            return step
        step.failure = storage.read_json(f"{step.attempt}/failure.json")
        if step.has_checkpoint:
            step.reason = "resumes from its checkpoint, on the files that it began with"
        elif step.artifact:
            step.reason = "asked for with --only"
        elif last := self.workspace.last_used(self.recipe.name, name):
            if name == "pretrain" and self.data_only and done["shard"].digest not in last.identity["inputs"].values():
                return Step(stage, "pending", "on_new_data is data-only; `--until pretrain` trains", held=True)
            step.reason = stage.reason(done, last) or "; ".join(_changes(last.identity, identity))
        else:
            step.reason = "has not run yet"
        if not (force or step.has_checkpoint) and (parent := stage.head_start(done, identity, step.attempt)):
            step.reason += f"; goes on from step {history.step_of(parent)} of an earlier run"
        step.state, step.artifact = "pending", None
        return step

    def plan(self) -> dict[str, Step]:
        steps: dict[str, Step] = {}
        for name in self.stages:
            steps[name] = self.assess(name, artifacts(steps), force=name in self.forced)
        return steps

    def curation(self) -> dict[str, Artifact]:
        """What `ingest`, `filter` and `dedup` have for today's files, or else what they last had."""
        current, chain = artifacts(self.plan()), dict[str, Artifact]()
        for name in ("ingest", "filter", "dedup"):
            found = current.get(name) if "ingest" in current else self.workspace.last_used(self.recipe.name, name)
            if not found or (chain and [*chain.values()][-1].digest not in found.identity["inputs"].values()):
                break
            chain[name] = found
        return chain

    def checked_plan(self) -> dict[str, Step]:
        """The plan, once every mistake that can be seen before any work has been looked for."""
        steps = self.plan()
        for name in self.targets:
            for need in self.stages[name].needs:
                if need not in self.targets and not steps[need].artifact:
                    raise Mistake(f"{name} needs {need}, which is not up to date. Use --until {name} instead.")
            if not steps[name].artifact and not steps[name].held:
                self.stages[name].outside_inputs()
                self.stages[name].check(artifacts(steps))
        return steps


def artifacts(steps: Mapping[str, Step]) -> Inputs:
    return {name: step.artifact for name, step in steps.items() if step.artifact}


def open_pipeline(recipe: Recipe, until: str | None = None, only: str | None = None) -> Pipeline:
    """The recipe's pipeline on today's files, unless a pretraining on an earlier list is unfinished."""
    for frozen in Listing.frozen(recipe):
        pipeline = Pipeline(recipe, frozen, until, only)
        if "pretrain" in pipeline.targets:
            pretrain = pipeline.plan()["pretrain"]
            if not pretrain.artifact and pretrain.has_checkpoint:
                return pipeline
    return Pipeline(recipe, Listing.of(recipe), until, only)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    if old["version"] != new["version"]:
        yield "this version of pfm computes it differently"
    before, after = dict(_flat(old["settings"])), dict(_flat(new["settings"]))
    for key in after | before:
        if before.get(key) != after.get(key):
            yield f"{key} changed from {before.get(key, 'unset')} to {after.get(key, 'unset')}"
    for name in new["inputs"] | old["inputs"]:
        if old["inputs"].get(name) != new["inputs"].get(name):
            yield f"{name} changed"


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
