"""Run recipes from Python. Each function returns what its command prints under `--json`."""

from pfm_flows.api import doctor, export, gc, plan, preview, promote, purge, releases, run, status, sweep, trace, why

__all__ = [
    "doctor",
    "export",
    "gc",
    "plan",
    "preview",
    "promote",
    "purge",
    "releases",
    "run",
    "status",
    "sweep",
    "trace",
    "why",
]
