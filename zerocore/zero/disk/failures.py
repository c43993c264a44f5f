"""Putting off a disk error until all ranks can raise it.

Note [Disk errors]
------------------
A rank that raised at once would leave its peers inside a collective. So `initialize`, `zero.Init`
and an update run in `failing_together`. There a failed read gives NaN, the rank plays its part to
the end, and one round then makes all raise. A gradient that was not written fails the norm, before
any weight changes. A parameter shard that was not read goes to the peers as NaN, and the round that
ends the pass carries the error; see `Order.report_fault`. Anywhere else a read raises, which a
checkpoint's `Control.run` shares.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from zerocore.errors import DiskError


class _Block(threading.local):
    errors: list[str] | None = None


_block = _Block()


def are_put_off() -> bool:
    """Whether this thread is inside `putting_off`."""
    return _block.errors is not None


def collector() -> list[str]:
    """Where the failure of a transfer that is started now belongs."""
    return [] if _block.errors is None else _block.errors


@contextmanager
def putting_off() -> Iterator[list[str]]:
    """A block that lists disk errors. One that is raised all the same only ends the block."""
    outer, errors = _block.errors, list[str]()
    _block.errors = errors
    try:
        yield errors
    except DiskError as error:
        errors.append(str(error))
    finally:
        _block.errors = outer
