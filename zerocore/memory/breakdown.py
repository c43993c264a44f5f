"""The categories in which plans and running engines both count memory."""

from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass

from pydantic import ByteSize

_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "buffers": "all-gather and reduce buffers",
    "activations": "activations",
    "total": "total",
}


@dataclass(frozen=True)
class Breakdown:
    """Bytes in one place at one moment."""

    weights: int = 0  # With the model's registered buffers.
    gradients: int = 0
    optimizer: int = 0  # With the fp32 master copy, where there is one.
    buffers: int = 0
    activations: int = 0  # With the batch, and the temporaries of forward and backward.

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __add__(self, other: "Breakdown") -> "Breakdown":
        return Breakdown(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, count: int) -> "Breakdown":
        return Breakdown(*(size * count for size in astuple(self)))

    def to_dict(self) -> dict[str, int]:
        return {**asdict(self), "total": self.total}


def show_size(size: float) -> str:
    """Such as '6.9 GiB'."""
    return ByteSize(size).human_readable(separator=" ")


def show_table(columns: Mapping[str, Breakdown]) -> str:
    """Plain text with a row for each category, fit for a log or an error message."""
    rows = [["", *columns]] + [
        [label, *(show_size(getattr(column, name)) for column in columns.values())]
        for name, label in _LABELS.items()
    ]
    return "\n".join(f"{row[0]:<34}" + "".join(f"{cell:>13}" for cell in row[1:]) for row in rows)
