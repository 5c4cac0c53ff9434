"""Solved examples before each prompt (Brown et al., 2020). All prompts get the same, so they are read only once."""

import random
from collections.abc import Callable

from pfm_core.errors import Mistake
from pfm_core.tasks.examples import Examples, read_examples
from pfm_core.tasks.settings import Asking

BETWEEN = "\n\n"


def prompts(examples: Examples) -> list[str]:
    return [(shots or "") + prompt for shots, prompt in zip(examples.get("shots"), examples["prompt"], strict=True)]


def with_shots(examples: Examples, settings: Asking, solutions: Callable[[Examples], list[str]]) -> Examples:
    """Adds the column `shots`. A file that has no more than are wanted gives them in its order."""
    if not settings.shots:
        return examples
    pool = read_examples(settings.shots_from, settings.without_labels()) if settings.shots_from else examples

    def solved(some: Examples) -> list[str]:
        return [
            f"{prompt} {solution}{BETWEEN}" for prompt, solution in zip(some["prompt"], solutions(some), strict=True)
        ]

    drawn = list(dict.fromkeys(solved(pool)))
    if len(drawn) > settings.shots:  # one more, to stand in for an example that is itself a shot
        drawn = random.Random(settings.seed).sample(drawn, settings.shots + 1)

    def shots(but: str | None) -> str:
        if len(chosen := [each for each in drawn if each != but][: settings.shots]) < settings.shots:
            raise Mistake(f"shots: {pool.file} has {len(chosen)} other examples to show, not {settings.shots}.")
        return "".join(chosen)

    usual = shots(None)
    return examples.having(shots=[shots(own) if own in drawn else usual for own in solved(examples)])
