"""Tasks: what a model is finetuned for and scored on. To add one, write its file and list it here."""

from pfm_core.tasks.classify import CLASSIFY
from pfm_core.tasks.perplexity import PERPLEXITY, PSEUDO_PERPLEXITY
from pfm_core.tasks.task import Examples, Task
from pfm_core.tasks.words import ANALOGY, WORD_SIMILARITY

TASKS = {task.name: task for task in (CLASSIFY, PERPLEXITY, PSEUDO_PERPLEXITY, ANALOGY, WORD_SIMILARITY)}

__all__ = ["TASKS", "Examples", "Task"]
