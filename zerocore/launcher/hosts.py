"""Hostfiles, and the choice of slots by --include, --exclude, --num_nodes and --num_gpus."""

import ipaddress
import re
import socket
from pathlib import Path

from zerocore.errors import ConfigError

# The slots of each host, in rank order.
Pool = dict[str, list[int]]

MAX_CHARACTERS = 1_000_000
MAX_SLOTS = 1_000_000


def read_lines(path: Path) -> list[tuple[str, str]]:
    """The lines that are neither blank nor comments, each after its place as `FILE:NUMBER`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"Cannot read {path}. Save it as UTF-8 text.") from None
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{path} is over the limit of 1 MB. Is it the right file?")
    if "\0" in text:  # As in UTF-16 without a byte-order mark.
        raise ConfigError(f"Cannot read {path}. Save it as UTF-8 text.")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [(f"{path}:{number}", line) for number, line in lines if line and line[0] != "#"]


def read_hostfile(path: Path) -> Pool:
    pool: Pool = {}
    total = 0
    for place, line in read_lines(path):
        host, slots = _read_entry(place, line)
        if host in pool:
            raise ConfigError(f"{place}: {host} is listed twice. Give each host one line.")
        if (total := total + slots) > MAX_SLOTS:
            raise ConfigError(f"{place}: the slots add up to over the limit of {MAX_SLOTS:,}.")
        pool[host] = list(range(slots))
    if not pool:
        raise ConfigError(f"{path} lists no hosts. Add a line `HOST slots=N` for each.")
    return pool


def include(pool: Pool, selection: str) -> Pool:
    named = _named_slots(pool, selection, "--include")
    return {host: named[host] for host in pool if host in named}


def exclude(pool: Pool, selection: str) -> Pool:
    named = _named_slots(pool, selection, "--exclude")
    rest = {
        host: [s for s in slots if s not in named.get(host, [])] for host, slots in pool.items()
    }
    if not any(rest.values()):
        raise ConfigError(f"--exclude {selection} leaves no slot to run on.")
    return {host: slots for host, slots in rest.items() if slots}


def take_first(pool: Pool, node_count: int | None, slot_count: int | None) -> Pool:
    if node_count and node_count > len(pool):
        raise ConfigError(
            f"--num_nodes is {node_count}, but the hosts are: {', '.join(pool)}. "
            "List the others in a --hostfile."
        )
    hosts = list(pool)[:node_count]
    for host in hosts:
        if slot_count and slot_count > len(pool[host]):
            raise ConfigError(
                f"--num_gpus is {slot_count}, but {host} has only {len(pool[host])} to use. "
                "Ask for fewer, or make more slots or devices available."
            )
    return {host: pool[host][:slot_count] for host in hosts}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_this_host(host: str) -> bool:
    name = socket.gethostname()
    return host in ("localhost", "127.0.0.1", "::1", name, name.partition(".")[0])


def _read_entry(place: str, line: str) -> tuple[str, int]:
    # A name that began with a dash would be read by ssh as a flag.
    entry = re.fullmatch(
        r"([^\s-]\S{0,299})\s+slots\s*=\s*(\d{1,4})(?:\s+max[_-]slots\s*=\s*\d+)?\s*(#.*)?", line
    )
    if not entry or int(entry[2]) == 0 or not entry[1].isprintable():
        raise ConfigError(
            f"{place}: expected `HOST slots=N` with N from 1 to 9999, not {line[:100]!r}."
        )
    return entry[1], int(entry[2])


def _named_slots(pool: Pool, selection: str, flag: str) -> Pool:
    """Read `HOST[:SLOT,SLOT...]@...`, where a bare host stands for all its slots."""
    named: Pool = {}
    for part in selection.split("@"):
        host, colon, numbers = (part, "", "") if part in pool else part.partition(":")
        if host not in pool:
            raise ConfigError(f"{flag} names {host!r}, but the hosts are: {', '.join(pool)}.")
        known = [str(slot) for slot in pool[host]]
        wanted = [number.strip() for number in numbers.split(",")] if colon else known
        for number in wanted:
            if number not in known:
                raise ConfigError(
                    f"{flag} names slot {number!r} of {host}, whose slots are {','.join(known)}."
                )
        named[host] = list(dict.fromkeys(named.get(host, []) + [int(n) for n in wanted]))
    return named
