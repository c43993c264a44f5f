"""Carry packets between TUN devices, late: `python relay.py ADDRESS...`.

Device portN is for the Nth address. Each line of input is the delay in seconds from then on, and
is answered by an empty line. The relay ends with its input.
"""

import fcntl
import os
import select
import socket
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_DESTINATION = slice(16, 20)  # In an IPv4 header.


def open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    return device


def relay(addresses: list[str]) -> None:
    devices = {socket.inet_aton(each): open_device(f"port{i}") for i, each in enumerate(addresses)}
    in_flight: deque[tuple[float, int, bytes]] = deque()
    delay = 0.0
    print(flush=True)
    while True:
        patience = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        # Not poll, which rounds its timeout up to milliseconds.
        for source in select.select([0, *devices.values()], [], [], patience)[0]:
            data = os.read(source, 65536)
            if source != 0:
                if target := devices.get(data[_DESTINATION]):
                    in_flight.append((time.monotonic() + delay, target, data))
            elif data:
                delay = float(data)
                print(flush=True)
            else:
                return
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, target, packet = in_flight.popleft()
            with suppress(OSError):  # The device is down.
                os.write(target, packet)


if __name__ == "__main__":
    relay(sys.argv[1:])
