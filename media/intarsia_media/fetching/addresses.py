"""The address policy: which hosts an image may be fetched from. It opens no connection."""

import contextlib
import re
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from intarsia.errors import ImageError

Address = IPv4Address | IPv6Address

_NUMERIC_HOST = re.compile(r"(0x[0-9a-f]*|[0-9]+)(\.(0x[0-9a-f]*|[0-9]+))*", re.IGNORECASE)
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# What `is_global` lets through, in some or all Python releases.
_NOT_PUBLIC = (
    IPv4Network("168.63.129.16/32"),  # Azure's host agent
    IPv4Network("192.0.0.0/24"),  # protocol assignments
    IPv4Network("192.88.99.0/24"),  # 6to4 relays
    IPv6Network("2001::/23"),  # protocol assignments, Teredo among them
    IPv6Network("2002::/16"),  # 6to4, which wraps any IPv4 address
    IPv6Network("3fff::/20"),  # documentation
)


def literal_address(host: str) -> Address | None:
    """The address that `host` spells (dotted, short, decimal, octal, hex, IPv6), or None for a name."""
    try:
        if ":" in host:
            return IPv6Address(host)
        if _NUMERIC_HOST.fullmatch(host.removesuffix(".")):
            return IPv4Address(socket.inet_aton(host.removesuffix(".")))
    except (ValueError, OSError):
        pass
    else:
        if not host.replace(".", "").isdigit():  # aiohttp would not hand this to its resolver
            return None
    raise ImageError("the URL's host is not a valid address")


def is_public(address: Address) -> bool:
    address = _unmapped(address)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in n for n in _NOT_PUBLIC)


class AddressPolicy:
    """Public addresses, and whatever `--allow-host` opens."""

    def __init__(self, allowed: Iterable[str]) -> None:
        # Each with its port, or None for all ports.
        self._names: list[tuple[str, int | None]] = []
        self._networks: list[tuple[IPv4Network | IPv6Network, int | None]] = []
        for entry in allowed:
            host, port = entry, None
            if with_port := re.fullmatch(r"([^:]+|\[.+\]):([0-9]+)", entry):
                host, port = with_port[1], int(with_port[2])
            try:
                self._networks.append((ip_network(host.strip("[]"), strict=False), port))
            except ValueError:
                self._names.append((_plain_name(host), port))

    def opens_name(self, host: str, port: int) -> bool:
        host = _plain_name(host)
        return any(
            name in ("*", host) or (name.startswith("*.") and host.endswith(name[1:]))
            for name, only_port in self._names
            if only_port in (None, port)
        )

    def permits(self, host: str, port: int, address: str) -> bool:
        """Whether to connect to `address`, which `host` spells or resolves to."""
        target = _unmapped(ip_address(address))
        return (
            is_public(target)
            or self.opens_name(host, port)
            or any(target in network and only_port in (None, port) for network, only_port in self._networks)
        )


def refusal(host: str) -> ImageError:
    # The resolved address is left out: it would map the private network for whoever asks.
    return ImageError(f"{host} is not a public address; the server's --allow-host {host} would open it")


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _plain_name(host: str) -> str:
    with contextlib.suppress(UnicodeError):
        host = host.encode("idna").decode()
    return host.lower().removesuffix(".")
