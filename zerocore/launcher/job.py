"""The description of a job, which is the same on every node."""

import dataclasses
import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    host: str
    # One for each rank: positions in the list of devices that are visible on that host.
    slots: list[int]


@dataclass(frozen=True)
class Job:
    nodes: list[Node]
    # A rank's command line is `program`, then --local_rank=N if it is wanted, then `arguments`.
    program: list[str]
    arguments: list[str]
    pass_local_rank: bool
    alias_deepspeed: bool  # Whether `import deepspeed` is zerocore in the ranks.
    master_addr: str
    master_port: int  # 0 stands for a free one.
    exports: dict[str, str]  # Variables to set on every node.
    bind_cores: bool
    core_list: list[int] | None
    log_prefix: str | None  # A rank's output goes to this path, followed by `_rankN.log`.
    grace_period: float
    save_timeout: float
    connection_timeout: float
    max_restarts: int
    restarts: int = 0  # So far.

    @property
    def world_size(self) -> int:
        return self.first_rank(len(self.nodes))

    def first_rank(self, node_rank: int) -> int:
        return sum(len(node.slots) for node in self.nodes[:node_rank])

    def to_json(self) -> str:
        """One line of ASCII, so that it passes unharmed between hosts."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        fields = json.loads(text)
        return cls(**fields | {"nodes": [Node(**node) for node in fields["nodes"]]})
