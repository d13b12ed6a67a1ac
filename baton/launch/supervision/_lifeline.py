"""A member's own connection to its host's command, so that watching and stopping it needs nothing of Ray.

The member's process sends its key and its pid. It gets a pipe for its log, and a controller its listening socket.
From then on it sends its liveness at least twice a second, and the host sends orders.

At the same address, with another key, a member can ask for memory that the host holds.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from enum import Enum
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import NamedTuple

import psutil

from baton.launch.logs import read_entry, relay
from baton.launch.supervision._host_memory import HostMemory

_GREETING_BYTES, _GREETING_S = 256, 120


class Order(Enum):
    LEAVE = b"leave"
    GIVE_WAY = b"give way"  # To a controller that drains while its successor starts.
    SWITCH = b"switch"  # To a node. After a colon comes its index in the other role.


class Ticket(NamedTuple):
    """Where a new process reports, and as whom."""

    address: str
    key: str


class Arrival(NamedTuple):
    connection: Connection
    process: psutil.Process


class Lifelines:
    """The host's end of all of them.

    With a `folder`, only this user can connect. Without, so can a Ray that runs as another user or has another /tmp.
    """

    def __init__(self, folder: Path | None) -> None:
        self.address = str(folder / "members") if folder else f"\0baton-{secrets.token_hex(8)}"
        self._listener = Listener(self.address, "AF_UNIX", backlog=socket.SOMAXCONN)
        self._expected: dict[str, tuple[Callable[[], str], socket.socket | None, Future[Arrival]]] = {}
        self.memory_ticket = Ticket(self.address, secrets.token_hex(16))
        self._memory = HostMemory()
        threading.Thread(target=self._accept, name="lifelines", daemon=True).start()

    def expect(self, log_name: Callable[[], str], listening: socket.socket | None) -> tuple[Ticket, Future[Arrival]]:
        """A process that comes after the future was cancelled is turned away."""
        key, arrival = secrets.token_hex(16), Future[Arrival]()
        self._expected[key] = log_name, listening, arrival
        arrival.add_done_callback(lambda _: self._expected.pop(key))
        return Ticket(self.address, key), arrival

    def _accept(self) -> None:
        while True:
            try:
                threading.Thread(target=self._serve, args=[self._listener.accept()], daemon=True).start()
            except (OSError, RuntimeError):  # The host is out of files or threads for now.
                time.sleep(1)

    def _serve(self, connection: Connection) -> None:
        reading, writing = os.pipe()
        with open(reading, encoding="utf-8", errors="replace") as log:
            try:
                # Nothing is unpickled until the key has shown who is calling.
                greeting = connection.recv_bytes(_GREETING_BYTES) if connection.poll(_GREETING_S) else b""
                key, _, rest = greeting.decode("latin-1").partition(" ")
                if secrets.compare_digest(key.encode(), self.memory_ticket.key.encode()):
                    with connection:
                        _send_descriptors(connection, [self._memory.open(rest)])
                    return
                name, listening, arrival = self._expected[key]
                pid = int(rest)
                _send_descriptors(connection, [writing, listening.fileno()] if listening else [writing])
                arrival.set_result(Arrival(connection, psutil.Process(pid)))
            except (EOFError, OSError, KeyError, InvalidStateError, psutil.Error):
                connection.close()
                return
            finally:
                os.close(writing)
            for line in log:
                relay(read_entry(line), member=name(), pid=pid)


def report_to_host(ticket: Ticket) -> tuple[Connection, int, socket.socket | None]:
    """Return the member's end of its lifeline, the descriptor for its log, and the socket to listen on."""
    connection, (log, *listening) = _greet(ticket, str(os.getpid()))
    return connection, log, socket.socket(fileno=listening[0]) if listening else None


def open_host_memory(ticket: Ticket, name: str) -> int:
    """Return a descriptor of the file that all the host's members get for this name."""
    connection, (descriptor,) = _greet(ticket, name)
    connection.close()
    return descriptor


def _greet(ticket: Ticket, word: str) -> tuple[Connection, list[int]]:
    connection = Client(ticket.address, "AF_UNIX")
    connection.send_bytes(f"{ticket.key} {word}".encode())
    with _as_socket(connection) as own:
        _, descriptors, _, _ = socket.recv_fds(own, 1, 2)
    if not descriptors:
        raise ConnectionError("its host no longer expects it")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return connection, descriptors


def _send_descriptors(connection: Connection, descriptors: list[int]) -> None:
    with _as_socket(connection) as own:
        socket.send_fds(own, [b"."], descriptors)


def _as_socket(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))
