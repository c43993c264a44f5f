"""The time that the engine's own calls take, without the script's in between."""

import math
import time

_WARM_UP_UPDATES = 2


class ThroughputTimer:
    """DeepSpeed's `tput_timer`: the time from each micro-batch's forward to its `step`.

    The host's clock will do, since every update waits for the device.
    """

    def __init__(self) -> None:
        self.epoch_count = self.micro_step_count = self.global_step_count = 0
        self.total_elapsed_time = 0.0
        self._samples = 0
        self._window_time = 0.0
        self._start: float | None = None

    def update_epoch_count(self) -> None:
        self.epoch_count += 1
        self.micro_step_count = 0

    def avg_samples_per_sec(self) -> float:
        """Without the first two updates, and so -inf until the third."""
        return self._samples / self.total_elapsed_time if self._samples else -math.inf

    def note_forward(self) -> None:
        self._start = self._start or time.perf_counter()

    def note_step(self, samples: int) -> None:
        """End a micro-batch, and with any `samples` an update."""
        if self._start is None:
            return
        self._window_time += time.perf_counter() - self._start
        self._start = None
        self.micro_step_count += 1
        if samples:
            self.global_step_count += 1
            if self.global_step_count > _WARM_UP_UPDATES:
                self._samples += samples
                self.total_elapsed_time += self._window_time
            self._window_time = 0.0
