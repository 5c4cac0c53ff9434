"""Looking after a workspace and its set-up: `gc`, `purge` and `doctor`."""
