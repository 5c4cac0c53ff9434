"""Solved examples before each prompt (Brown et al., 2020). All prompts get the same, so they are read only once."""

import random
from collections.abc import Callable

from pfm_core.errors import Mistake
from pfm_core.tasks.examples import Examples, read_examples
from pfm_core.tasks.settings import Asking

BETWEEN = "\n\n"


def with_shots(examples: Examples, settings: Asking, solutions: Callable[[Examples], list[str]]) -> Examples:
    """Adds the column `shots`. A file that has no more than are wanted gives them in its order."""
    if not settings.shots:
        return examples
    pool = read_examples(settings.shots_from, settings.without_labels()) if settings.shots_from else examples
    solved = dict(zip(pool["prompt"], solutions(pool), strict=True))
    prompts = list(solved)
    if len(prompts) > settings.shots:  # one more, to stand in for an example that is itself a shot
        prompts = random.Random(settings.seed).sample(prompts, settings.shots + 1)

    def shots(but: str | None) -> str:
        if len(chosen := [each for each in prompts if each != but][: settings.shots]) < settings.shots:
            raise Mistake(f"shots: {pool.file} has {len(chosen)} examples to show, not {settings.shots}.")
        return "".join(f"{prompt} {solved[prompt]}{BETWEEN}" for prompt in chosen)

    usual = shots(None)
    return examples.having(shots=[shots(prompt) if prompt in prompts else usual for prompt in examples["prompt"]])
