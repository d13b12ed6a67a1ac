"""TCP ports: taking one, finding one, and writing its address."""

import errno
import socket

from baton.cluster._channels import LOOPBACK
from baton.core._errors import StartupError

_BACKLOG = 4096


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use. Stop what listens there, or choose another {flag}.") from error
        raise StartupError(f"Cannot listen on {host}:{port}: {error}. Check --host and {flag}.") from error


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def http_url(host: str, port: int) -> str:
    """The URL at which a client on this host reaches a listener."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
