"""A finished plan, as text and as JSON."""

import json
import textwrap
from dataclasses import dataclass
from typing import Any

from zerocore.memory.breakdown import Breakdown, show_size, show_table
from zerocore.memory.remedies import Remedy

_WIDTH = 100


@dataclass(frozen=True)
class Plan:
    """What `zerocore.memory.plan` finds. Sizes are in bytes; print it for the table."""

    job: str  # The model, the ranks and the config, in words.
    device: Breakdown  # On each device, at its peak.
    host: Breakdown  # On each host, for all its ranks.
    disk: Breakdown  # The same, under NVMe offload.
    peak_phase: str | None
    activations_after_forward: int | None
    trace_error: str | None  # If set, the figures are model state alone.
    usable_device_memory: int | None  # What the device has, less the reserve.
    host_memory: int | None
    fits: bool | None  # None if there is no limit, or no trace and the model state fits.
    largest_micro_batch: int | None  # With the config as it is; 0 if none fits.
    remedies: list[Remedy]  # Cheapest first.
    largest_micro_batch_after_remedy: int | None  # With the first of them.
    config: dict[str, Any] | None  # One that fits: the given one, or the first remedy's.
    notes: list[str]  # What was assumed, and what is not counted.

    def to_dict(self) -> dict[str, Any]:
        """The same fields, in JSON's types."""
        remedies = [
            {
                "changes": each.changes,
                "device": each.peak.device.to_dict(),
                "host": each.peak.host.to_dict(),
                "disk": each.peak.disk.to_dict(),
            }
            for each in self.remedies
        ]
        sizes = {name: getattr(self, name).to_dict() for name in ("device", "host", "disk")}
        return {**vars(self), **sizes, "remedies": remedies}

    def __str__(self) -> str:
        disk = {"host's disk": self.disk} if self.disk.total else {}
        table = show_table({"per device": self.device, "per host": self.host, **disk})
        if self.activations_after_forward is None:
            moment = f"Model state only, without activations and buffers: {self.trace_error}"
        else:
            kept = show_size(self.activations_after_forward)
            moment = f"The peak is in {self.peak_phase}. Forward leaves {kept} of activations."
        notes = "\n".join(_wrap(note, "- ") for note in self.notes)
        parts = [self.job, f"{table}\n{_wrap(moment)}", self._verdict(), self._advice(), notes]
        return "\n\n".join(filter(None, parts))

    def _verdict(self) -> str:
        if self.usable_device_memory is None:
            return "Give the device's memory size for a verdict."
        needs = f"{show_size(self.device.total)} of {show_size(self.usable_device_memory)} usable"
        needs += " on each device"
        if self.host_memory is not None:
            needs += f", {show_size(self.host.total)} of {show_size(self.host_memory)} on each host"
        verdicts = {
            True: "It fits",
            False: "It does not fit",
            None: "No verdict without activations",
        }
        text = f"{verdicts[self.fits]}: {needs}."
        if self.largest_micro_batch:
            text += f" The largest micro-batch that fits is {self.largest_micro_batch}."
        elif self.largest_micro_batch == 0:
            text += " No micro-batch fits."
        return _wrap(text)

    def _advice(self) -> str:
        if self.fits is not False or self.trace_error:
            return ""
        if not self.remedies:
            return "No change to the config makes it fit. Use more ranks, or smaller samples."
        lines = ["Changes that make it fit, cheapest first:"]
        for number, remedy in enumerate(self.remedies, 1):
            device, host = show_size(remedy.peak.device.total), show_size(remedy.peak.host.total)
            disk = remedy.peak.disk.total
            on_disk = f", and {show_size(disk)} in each host's nvme_path" if disk else ""
            lines.append(f"{number}. {device} per device and {host} per host{on_disk}, with")
            lines += [f"     {key}: {json.dumps(value)}" for key, value in remedy.changes.items()]
        largest = self.largest_micro_batch_after_remedy
        return "\n".join([*lines, f"With the first, the largest micro-batch is {largest}."])


def _wrap(text: str, bullet: str = "") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=bullet, subsequent_indent=" " * len(bullet))
