"""Run recipes from Python. `run`, `plan` and `status` return what their commands print under `--json`."""

from pfm_flows.api import export, plan, run, status

__all__ = ["export", "plan", "run", "status"]
