"""A record for each logged step of the whole run, across resumes: in `metrics.jsonl`, and as TensorBoard events."""

import json
import math
import struct
import time
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from pfm_core import storage
from pfm_core.training.history import logged_steps

_CURVES = ("loss", "learning_rate", "gradient_norm", "tokens", "validation", "reward", "kl", "length", "stopped")


class _Growing:
    """Object stores cannot append, so there the file is rewritten at each `flush`."""

    def __init__(self, url: str, content: bytes) -> None:
        self.url, self.content = url, bytearray(b"" if storage.is_local(url) else content)
        storage.write(url, content)

    def append(self, more: bytes) -> None:
        if storage.is_local(self.url):
            with storage.guarded(self.url), open(self.url, "ab") as file:
                file.write(more)
        else:
            self.content += more

    def flush(self) -> None:
        if not storage.is_local(self.url):
            storage.write(self.url, bytes(self.content))


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _event(record: dict[str, Any], began: float) -> bytes:
    """An event in TFRecord's frame. tensorboardX's own writers cannot write to a buffer."""
    curves = [name for name, value in record.items() if name.partition("/")[0] in _CURVES and value is not None]
    values = [{"tag": name, "simple_value": record[name]} for name in curves]
    data = Event(
        wall_time=began + record["seconds"], step=record["step"], summary={"value": values}
    ).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))


class MetricsLog:
    def __init__(self, folder: str, resumed_from_step: int, resumed_from_folder: str) -> None:
        # What came after the checkpoint is trained again.
        earlier = [record for record in logged_steps(resumed_from_folder) if record["step"] <= resumed_from_step]
        self.began = time.time() - (earlier[-1]["seconds"] if earlier else 0)
        self.lines = _Growing(f"{folder}/metrics.jsonl", b"".join(map(_line, earlier)))
        storage.remove(f"{folder}/tensorboard")  # a running TensorBoard notices a new file, but not a shorter one
        events = b"".join(_event(record, self.began) for record in earlier)
        self.events = _Growing(f"{folder}/tensorboard/events.out.tfevents.{time.time_ns()}", events)

    def add(self, record: dict[str, Any]) -> None:
        lost = (name for name, value in record.items() if isinstance(value, float) and not math.isfinite(value))
        finite = record | dict.fromkeys(lost)  # JSON has no NaN
        self.lines.append(_line(finite))
        self.events.append(_event(finite, self.began))

    def flush(self) -> None:
        self.lines.flush()
        self.events.flush()
