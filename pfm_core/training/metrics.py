"""`metrics.jsonl`: a line for each logged step of the whole run, across resumes."""

import json
import math
from contextlib import suppress
from typing import Any

from pfm_core import storage


class MetricsLog:
    def __init__(self, folder: str, resumed_from_step: int, resumed_from_folder: str) -> None:
        self.url = f"{folder}/metrics.jsonl"
        self.lines: list[bytes] = []
        with suppress(FileNotFoundError):
            # What came after the checkpoint is trained again, and the last line may be torn.
            earlier = storage.read(f"{resumed_from_folder}/metrics.jsonl").splitlines(keepends=True)
            whole = [line for line in earlier if line.endswith(b"\n")]
            self.lines = [line for line in whole if json.loads(line)["step"] <= resumed_from_step]
        storage.write(self.url, b"".join(self.lines))

    def add(self, record: dict[str, Any]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in record.items()}  # JSON has no NaN
        self.lines.append(json.dumps(finite).encode() + b"\n")
        if storage.is_local(self.url):
            with open(self.url, "ab") as file:
                file.write(self.lines[-1])

    def flush(self) -> None:
        """Object stores cannot append, so there the file is rewritten at each checkpoint."""
        if not storage.is_local(self.url):
            storage.write(self.url, b"".join(self.lines))
