"""What an op builder is told about the device that it builds for."""

import re
from dataclasses import dataclass

from zerocore.errors import ConfigError


@dataclass(frozen=True)
class BuildTarget:
    kind: str  # A torch device type.
    capability: int = 0  # Of a GPU: 90 for sm_90.
    vector_instructions: str = ""  # Of the host: "avx512", "avx2" or "baseline".

    @classmethod
    def for_gpu_architecture(cls, name: str) -> "BuildTarget":
        """The target for a name such as `sm_90`. That GPU need not be present."""
        match = re.fullmatch(r"sm_(\d{2,3})", name)
        if match is None:
            raise ConfigError(f"{name!r} is not a GPU architecture. Write it like sm_80 or sm_100.")
        return cls("cuda", capability=int(match[1]))

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    def __str__(self) -> str:
        if self.is_gpu:
            return f"sm_{self.capability}"
        return f"{self.kind} ({self.vector_instructions})" if self.is_host else self.kind
