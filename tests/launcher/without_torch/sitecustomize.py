"""On PYTHONPATH, this spares a launcher the seconds that importing torch costs.

The launcher then assumes CPU ranks and serves no store, which suits ranks that never meet.
"""

import os

if "RANK" not in os.environ:
    from zerocore.launcher import machine, node

    cores = sorted(os.sched_getaffinity(0))
    machine.Machine.detect = lambda: machine.Machine([], [], cores, usable_cores=6)
    node.host_store = lambda job: (job, None)
