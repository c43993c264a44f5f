"""Choosing the network interface that gloo listens on. The launcher uses this, so no torch here.

Note [Gloo's interface]
-----------------------
gloo tells its peers to connect to whatever this host's name resolves to. Debian and Ubuntu make
that 127.0.1.1, which no other host can reach. GLOO_SOCKET_IFNAME overrides it, so where the user
has not set that, zerocore does. It takes the first of these that NCCL_SOCKET_IFNAME allows: the
interface of the host's name, the one with the route to another host of the job, and any other.
"""

import ipaddress
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

VARIABLE = "GLOO_SOCKET_IFNAME"


def gloo_settings(address: str | None, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environment` on a host that reaches its peers from `address`, if known."""
    if environment.get(VARIABLE):
        return {}
    owners = _interfaces_by_address()
    named, routed = owners.get(_address_of_host_name(owners)), owners.get(address or "")
    candidates = [name for name in (named, routed) if name]
    if rule := environment.get("NCCL_SOCKET_IFNAME"):
        allowed = [name for name in (*candidates, *owners.values()) if _nccl_allows(rule, name)]
        candidates = allowed or candidates
    # Left alone, gloo takes the very address of the name, which may not be its interface's first.
    return {VARIABLE: candidates[0]} if candidates and candidates[0] != named else {}


def address_towards(host: str) -> str | None:
    """This host's address on the route to `host`. None if that is loopback, or there is none."""
    for family, target in _resolve(host):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((target, 1))  # For UDP this picks a route, and sends nothing.
            if _is_routable(address := probe.getsockname()[0]):
                return address
    return None


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [(family, str(address[0])) for family, *_, address in found]


def _address_of_host_name(own_addresses: Iterable[str]) -> str:
    """As gloo does: the first that can be bound, and else loopback."""
    for _, address in _resolve(socket.gethostname()):
        if address in own_addresses or not _is_routable(address):
            return address
    return "127.0.0.1"


def _interfaces_by_address() -> dict[str, str]:
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name.partition(":")[0] in running
        and entry.family in (socket.AF_INET, socket.AF_INET6)
        and _is_routable(entry.address)
    }


def _is_routable(text: str) -> bool:
    address = ipaddress.ip_address(text)
    # An IPv6 link-local address needs a scope, which means nothing on another host.
    return not (address.is_loopback or (address.version == 6 and address.is_link_local))


def _nccl_allows(rule: str, name: str) -> bool:
    """The rule lists prefixes, or whole names after `=`. A leading `^` excludes them."""
    listed = rule.removeprefix("^")
    words = tuple(filter(None, listed.removeprefix("=").split(",")))
    matches = name in words if listed.startswith("=") else name.startswith(words)
    return matches != rule.startswith("^")
