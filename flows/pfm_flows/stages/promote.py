"""Judge a run's models by the recipe's conditions, and give the `production` alias to those that pass."""

from collections.abc import Iterator, Sequence
from typing import Any

from pfm_core import storage
from pfm_core.bits import bits_per_byte
from pfm_core.errors import Mistake
from pfm_flows.conditions import Condition
from pfm_flows.lineage import Lineage
from pfm_flows.production import Production, model_digests
from pfm_flows.stages.evaluate import Evaluate
from pfm_flows.stages.job import Job
from pfm_flows.stages.pretrain import Adopt
from pfm_flows.stages.stage import Inputs, Occasion, Output, Stage

HELD_OUT = "pretrain.bits_per_byte"

Scores = dict[str, float]  # by EVALUATION.METRIC


class Promote(Stage):
    """Production is not in the key: models are judged once, so a rollback or a later model starts no new trial."""

    name = "promote"

    def __init__(self, occasion: Occasion, before: Sequence[Stage]) -> None:
        super().__init__(occasion)
        self.needs = tuple(stage.name for stage in before if stage.name not in ("ingest", "filter", "dedup"))
        self.evaluations = [stage for stage in before if isinstance(stage, Evaluate)]
        self.conditions = [Condition.parse(text) for text in self.recipe.promote or ()]

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return {"recipe": self.recipe.name, "conditions": "; ".join(each.text for each in self.conditions) or "none"}

    def check(self, inputs: Inputs) -> None:
        if (
            any(each.score == HELD_OUT for each in self.conditions)
            and (own := Adopt(self.occasion).outcome()).output != "next"
        ):
            raise Mistake(f"promote: {own.description} has no score {HELD_OUT}. Name an evaluation's instead.")

    def run(self, job: Job) -> Output:
        production = Production.of_recipe(self.recipe)
        again = bool(production.current and production.current.digests == model_digests(job.inputs))
        faults = [] if again else list(_objections(production, job.inputs))
        ours, theirs = self._scores(job.inputs), Scores()
        if production.current and not again:
            try:
                theirs = self._production_scores(job, production, ours)
            except Mistake as error:
                faults += [f"production cannot be scored: {error}"] * any(each.factor for each in self.conditions)

        trials = [_trial(condition, ours, theirs) for condition in self.conditions]
        faults += [_fault(trial) for trial in trials if not trial["met"]]
        stats = {
            "promoted": not faults,
            "faults": faults,
            "against": production.current.version if production.current and not again else None,
            "conditions": trials,
            "scores": {name: {"candidate": value, "production": theirs.get(name)} for name, value in ours.items()},
        }
        if not faults:
            with production.changing() as latest:
                if latest.current != production.current:
                    raise Mistake("The production alias was changed during this comparison. Run again.")
                stats["version"] = latest.promote(job.inputs, by="conditions").version
        return Output(storage.digest(stats), stats)

    def _scores(self, inputs: Inputs) -> Scores:
        held_out = inputs["pretrain"].stats.get("bits_per_byte")
        scores = {HELD_OUT: held_out} if held_out else {}
        for stage in self.evaluations:
            scores |= _named(stage, inputs[stage.name].stats)
        return scores

    def _production_scores(self, job: Job, production: Production, ours: Scores) -> Scores:
        """On the candidate's examples. The held-out text is scored again for both, in the same precision."""
        scores = Scores()
        for stage in self.evaluations:
            if model := production.artifact(stage.needs[0]):
                known = production.artifact(stage.name)
                same = known and stage.has_scored(known, model, job.inputs)
                scores |= _named(stage, known.stats if known and same else stage.result(job, model.path).stats())
        if HELD_OUT in ours and (model := production.artifact("pretrain")):
            texts = f"{job.inputs['shard'].path}/held_out.parquet"
            for each, folder in ((ours, job.inputs["pretrain"].path), (scores, model.path)):
                nats, sizes = job.score("pfm_core.inference.held_out:held_out_nats", folder, texts)
                each[HELD_OUT] = bits_per_byte(sum(nats), sum(sizes))
        return scores


def _named(stage: Evaluate, stats: dict[str, Any]) -> Scores:
    return {f"{stage.name.partition('.')[2]}.{metric}": value for metric, value in stats["metrics"].items()}


def _objections(production: Production, inputs: Inputs) -> Iterator[str]:
    """What no score makes up for."""
    if earlier := production.release_of(inputs):
        yield f"it is version {earlier.version}, which was replaced"
    ours, model = Lineage.at(inputs["pretrain"].path), production.artifact("pretrain")
    theirs = model and Lineage.at(model.path)
    if ours and ours.base and theirs and ours.base not in (theirs.legs[-1].folder, theirs.base):
        yield "it was trained on from a model that has left production since"


def _trial(condition: Condition, ours: Scores, theirs: Scores) -> dict[str, Any]:
    value, limit = ours.get(condition.score), condition.limit(theirs.get(condition.score))
    met = value is not None and (limit is None or condition.holds(value, limit))
    return {"condition": condition.text, "value": value, "limit": limit, "met": met}


def _fault(trial: dict[str, Any]) -> str:
    if trial["value"] is None:
        is_held_out = trial["condition"].startswith(HELD_OUT)
        cause = "the corpus is too small to hold any text out" if is_held_out else "such a model has no such score"
        return f"{trial['condition']} cannot be checked, as {cause}"
    return f"{trial['condition']} does not hold: it is {trial['value']:.4g}, and the limit is {trial['limit']:.4g}"
