"""Notice that training has come to a halt, and which ranks the others are waiting for."""

from collections.abc import Sequence

from pfm_core.training.pulse import Pulse

_SLOW_WORK_SECONDS = 3600  # for starting, compiling, loading, saving and scoring
_MARGIN = 10  # times the longest pause that has ended by itself


class StallWatch:
    def __init__(self, ranks: int, limit: float) -> None:
        self.limit = limit
        self.beats, self.pause, self.longest_pause = 0, 0.0, 0.0
        self.silence, self.steady = [0.0] * ranks, False

    def stalled(self, pulses: Sequence[Pulse], silent: Sequence[int], seconds: float) -> list[int]:
        """Call this at each look, with the ranks that did not answer and the `seconds` since the last look."""
        self.silence = [so_far + seconds if rank in silent else 0 for rank, so_far in enumerate(self.silence)]
        beats = [pulse.beats for pulse in pulses]
        self.pause += seconds
        if sum(beats) > self.beats:
            self.longest_pause = max(self.longest_pause, self.pause * self.steady)
            self.beats, self.pause = sum(beats), 0
        self.steady = all(pulse.steady for pulse in pulses)
        if frozen := [rank for rank, silence in enumerate(self.silence) if silence > self.limit]:
            return frozen
        if self.pause < max(self.limit, _MARGIN * self.longest_pause if self.steady else _SLOW_WORK_SECONDS):
            return []
        return list(silent) or [rank for rank, count in enumerate(beats) if count == min(beats)]
