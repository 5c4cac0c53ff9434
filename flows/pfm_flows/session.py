"""What work on a workspace has around it: a terminal with a log, and a Ray cluster."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pfm_core.errors import Failure, Mistake
from pfm_flows.engines.cluster import Cluster
from pfm_flows.recipe import Recipe
from pfm_flows.terminal import Terminal
from pfm_flows.workspace import Workspace


@dataclass(frozen=True)
class Session:
    terminal: Terminal
    cluster: Cluster

    def explained(self, error: Exception) -> Failure:
        """The error in a line. If it is none of ours, its traceback goes to the log."""
        if isinstance(error, Failure):
            return error
        self.terminal.record("".join(traceback.format_exception(error)))
        cause = getattr(error, "cause", None) or error  # Ray wraps what a task raised
        summary = f"{type(cause).__name__}: {cause}".splitlines()[0]
        return Failure(f"{summary}\nThe details are in {self.terminal.log}.")


@contextmanager
def session_for(recipe: Recipe) -> Iterator[Session]:
    try:
        log = Workspace(recipe.workspace).new_log()
    except OSError as error:
        raise Mistake(f"workspace: cannot write in {recipe.workspace}: {error.strerror}.") from None
    with Terminal(log) as terminal, Cluster(recipe.cluster.address, recipe.workspace) as cluster:
        terminal.begin("starting")
        session = Session(terminal, cluster)
        try:
            yield session
        except Exception as error:
            raise session.explained(error) from None
        finally:
            terminal.begin("stopping")
