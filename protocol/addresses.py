"""Parses the HOST:PORT addresses that users write."""

from protocol.errors import ConfigError


def split_address(address: str, flag: str, expected: str = "HOST:PORT") -> tuple[str, int]:
    """Return the host, without the brackets of an IPv6 address, and the port."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ConfigError(f"{flag} must be {expected}, not {address}")
    return host.strip("[]"), int(port)


def check_control_address(address: str) -> None:
    """Check an address for gRPC, which also takes a resolver's name, as in dns:///HOST:PORT."""
    split_address(address.rpartition("///")[2], "--control-address")
