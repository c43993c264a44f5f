"""Run functions at once, each in a process that has torch loaded already."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import cloudpickle
import psutil

from tests.launcher.running import PATIENCE
from tests.ranks import FORK_SERVER


def run_forked(*jobs):
    """The result of each `(host, function, *arguments)`. A host of None is this one."""
    with ExitStack() as stack:
        futures = []
        for host, function, *arguments in jobs:
            cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
            pool = stack.enter_context(ProcessPoolExecutor(1, FORK_SERVER))
            stack.callback(psutil.Process(pool.submit(os.getpid).result()).kill)
            call = cloudpickle.dumps((function, arguments))
            futures.append(pool.submit(_call, host, dict(os.environ), os.getcwd(), call))
        return [future.result(PATIENCE) for future in futures]


def _call(host, environment, folder, call):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if host:
        host.enter()
    function, arguments = cloudpickle.loads(call)
    return function(*arguments)
