"""What this host offers to its ranks."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    # The variables that choose devices, and the visible devices as those variables name them.
    # Both are empty where ranks compute on the CPU, which takes any number of ranks.
    device_variables: list[str]
    devices: list[str]
    # The cores that this process may run on, and how many it can keep busy under a cgroup quota.
    cores: list[int]
    usable_cores: int

    @classmethod
    def detect(cls) -> "Machine":
        """Ask the accelerator, which creates no device context for these questions."""
        # Importing torch takes seconds, which --help and a mistyped flag should not cost.
        from zerocore.accelerator import get_accelerator

        accelerator = get_accelerator()
        variables, devices = [], []
        if accelerator.name != "cpu":
            variables = [f"{accelerator.name.upper()}_VISIBLE_DEVICES"]
            listed, count = os.environ.get(variables[0]), accelerator.device_count()
            names = range(count) if listed is None else listed.split(",")[:count]
            devices = [str(name).strip() for name in names]
        cores = sorted(os.sched_getaffinity(0))
        return cls(variables, devices, cores, accelerator.usable_cores())

    def device_numbers(self) -> list[int]:
        """How --include and --exclude name the devices: by number, or by position for UUIDs."""
        if all(device.isdecimal() for device in self.devices):
            return [int(device) for device in self.devices]
        return list(range(len(self.devices)))
