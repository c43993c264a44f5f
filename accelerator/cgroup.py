"""The limits that Linux control groups, v1 or v2, put on this process.

A limit on any ancestor binds too, so each function takes the tightest along the path. It returns
infinity where nothing is limited. `root` is the top of the file system.
"""

import math
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# The limit, the usage, and the key in memory.stat for cache that the kernel drops under pressure.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "{}_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
)


def core_limit(root: Path = _ROOT) -> float:
    """CPU time allowed per unit of wall time."""
    limit = math.inf
    for group in _groups("cpu", root):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if words and words[0].isdigit():
            limit = min(limit, int(words[0]) / int(words[1]))
    return limit


def memory_limit(root: Path = _ROOT) -> float:
    return min((limit for limit, _ in _memory_limits_and_use(root)), default=math.inf)


def memory_left(root: Path = _ROOT) -> float:
    left = (max(0, limit - used) for limit, used in _memory_limits_and_use(root))
    return min(left, default=math.inf)


def _memory_limits_and_use(root: Path) -> Iterator[tuple[int, int]]:
    for group in _groups("memory", root):
        for limit_file, usage_file, cache_key in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                cache = sum(
                    int(stat.get(cache_key.format(age), 0)) for age in ("active", "inactive")
                )
                yield int(limit[0]), int(usage[0]) - cache


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and its ancestors. A container may show only the top one."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_v2 = not controllers
        if is_v2 or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("" if is_v2 else controller)
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
