"""The score that compares language models across tokenizers."""

import math


def bits_per_byte(nats: float, size: int) -> float:
    return nats / math.log(2) / size
