"""Nothing listens beyond this machine without a secret, unless the user says that this is meant."""

import ipaddress
import socket
from typing import Literal

from intarsia.errors import ConfigError
from intarsia.settings import ENV_PREFIX, Settings


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def is_exposed(settings: Settings, secret: Literal["api_key", "grpc_token"]) -> bool:
    return not (getattr(settings, secret) or settings.allow_unauthenticated or is_loopback(settings.host))


def refuse_if_exposed(settings: Settings, secret: Literal["api_key", "grpc_token"]) -> None:
    if is_exposed(settings, secret):
        service = "the gateway" if secret == "api_key" else "the vision service"
        raise ConfigError(
            f"anyone who reaches --host {settings.host} could use {service}; "
            f"set {ENV_PREFIX}{secret.upper()}, or pass --allow-unauthenticated if that is meant"
        )
