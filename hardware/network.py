"""Tells whether a host name means this machine's loopback. That may take a DNS look-up."""

import ipaddress
import socket


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
