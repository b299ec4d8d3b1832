"""Addresses as users write them."""

from protocol.errors import ConfigError


def split_address(address: str, flag: str, expected: str = "HOST:PORT") -> tuple[str, int]:
    """The host, without the brackets of an IPv6 one, and the port."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ConfigError(f"{flag} must be {expected}, not {address}")
    return host.strip("[]"), int(port)


def check_control_address(address: str) -> None:
    """A client's goes to gRPC, which also takes the name of a resolver, as in dns:///HOST:PORT."""
    split_address(address.rpartition("///")[2], "--control-address")
