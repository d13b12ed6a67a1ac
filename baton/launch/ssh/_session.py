"""One command on one host, through the system's ssh."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from pydantic import Field

from baton.core import StartupError
from baton.launch.logs import Entry, read_entry
from baton.launch.ssh._heartbeat import BEAT, BEAT_S, CHANGE, CHANGING, READY, STOP, HostAssignment
from baton.settings import Port, Strict

SSH_FAILED = 255

# BatchMode, because many hosts cannot share one terminal for a password.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3")


class SshSettings(Strict):
    """What is unset is left to the user's own ssh config."""

    user: str | None = Field(None, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@-]*$")
    port: Port | None = None
    key: Path | None = None
    command: str = Field("baton", min_length=1)


@dataclass(frozen=True)
class Remote:
    address: str
    ssh: SshSettings
    arguments: list[str]  # Of `baton`.

    def command_line(self) -> list[str]:
        ssh = self.ssh
        words = ["ssh", "-T", *(f"-o{option}" for option in _OPTIONS)]
        for flag, value in ("-l", ssh.user), ("-p", ssh.port), ("-i", ssh.key and os.path.expanduser(ssh.key)):
            words += [flag, str(value)] if value else []
        # The remote shell starts in the home folder. Every word is quoted for it, and so a ~ would stay a ~.
        program = "." + ssh.command[1:] if ssh.command.startswith("~/") else ssh.command
        return [*words, "--", self.address, shlex.join(["exec", program, *self.arguments])]


class Session:
    def __init__(self, remote: Remote, assignment: HostAssignment, heard: Callable[[Entry], None]) -> None:
        self.ready = asyncio.Event()
        self.last_line = ""
        self.is_changing = False  # It has taken its turn, and stops to be started again.
        self._remote = remote
        self._assignment = assignment
        self._heard = heard
        self._process: asyncio.subprocess.Process | None = None

    async def run(self) -> int:
        """Return the exit status. Cancelling this ends ssh, and the command then stops by itself."""
        pipe = asyncio.subprocess.PIPE
        try:
            process = self._process = await asyncio.create_subprocess_exec(
                *self._remote.command_line(),
                stdin=pipe,
                stdout=pipe,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,  # So that Ctrl-C does not end ssh before the host has drained.
            )
        except FileNotFoundError as error:
            raise StartupError("`baton launch` needs ssh on PATH. Install OpenSSH's client.") from error
        self._say(msgspec.json.encode(self._assignment) + b"\n")
        beating = asyncio.create_task(self._beat())
        try:
            assert process.stdout is not None
            await self._relay(process.stdout)
            return await process.wait()
        finally:
            beating.cancel()
            with contextlib.suppress(ProcessLookupError):
                process.kill()

    def stop(self) -> None:
        """The first call drains the host, and the next ends it at once."""
        self._say(STOP)

    def ask_to_change(self) -> None:
        self._say(CHANGE)

    async def _relay(self, output: asyncio.StreamReader) -> None:
        while not output.at_eof():
            with contextlib.suppress(ValueError):  # A line of over 64 KiB is dropped.
                if line := (await output.readline()).decode(errors="replace").rstrip():
                    message = (entry := read_entry(line))["message"]
                    # ssh's own last words must not hide the command's.
                    self.last_line = message if not self.last_line.startswith("Error: ") else self.last_line
                    self._heard(entry)
                    self.is_changing |= message == CHANGING
                    if message == READY:
                        self.ready.set()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            self._say(BEAT)

    def _say(self, line: bytes) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(line)
