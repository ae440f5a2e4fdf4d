"""Loopback ports."""

import random
import socket

from app.core.errors import Conflict

HOST = "127.0.0.1"

# Below the ephemeral range, so no outgoing connection takes a port while its server restarts.
_RANGE = range(15000, 32768)
_handed_out: set[int] = set()


def require_free(port: int, advice: str) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise Conflict(f"cannot listen on port {port} ({cause}): {advice}") from None


def free_port(preferred: int | None = None) -> int:
    """Never the same one twice, since its server may not have started yet."""
    port = preferred
    while not port or port > 65535 or port in _handed_out or not _is_free(port):
        port = random.SystemRandom().choice(_RANGE)
    _handed_out.add(port)
    return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def _is_free(port: int) -> bool:
    try:
        require_free(port, "")
    except Conflict:
        return False
    return True
