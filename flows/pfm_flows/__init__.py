"""Run recipes from Python. Each function returns what its command prints under `--json`."""

from pfm_flows.api import export, plan, run, status, why

__all__ = ["export", "plan", "run", "status", "why"]
