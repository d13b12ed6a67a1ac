"""Finds or fetches the etcd server, and runs a private one on loopback."""

import asyncio
import logging
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from baton.cluster._channels import LOOPBACK
from baton.cluster._membership import ETCD_ERRORS, LEASE_TTL_S, Registry
from baton.cluster._ports import free_ports
from baton.core._errors import StartupError
from baton.launch._processes import die_with_parent

_START_TIMEOUT_S = 20
_REVIVE_PAUSE_S = 5

_log = logging.getLogger(__name__)


def find_etcd() -> Path:
    """Use the one on PATH, or else conda-forge's, which is fetched once into the user's cache."""
    if found := shutil.which("etcd"):
        return Path(found).absolute()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "baton"
    binary = cache / "etcd"
    if not binary.exists():
        _log.info("Fetching etcd from conda-forge into %s, once", cache)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                asyncio.run(_fetch(Path(scratch))).replace(binary)
        except Exception as error:  # rattler's errors share no base class.
            raise StartupError(
                f"etcd is not on PATH, and fetching it failed ({str(error).strip().splitlines()[0]}). Install it with "
                "`sudo apt install etcd-server` or `brew install etcd`, or name a running one with --etcd."
            ) from error
    return binary


async def _fetch(scratch: Path) -> Path:
    import rattler

    gateway = rattler.Gateway(cache_dir=scratch / "index")
    records = await rattler.solve(
        ["conda-forge"], ["etcd>=3.4"], gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, scratch / "prefix", cache_dir=scratch / "packages", show_progress=False)
    return scratch / "prefix" / "bin" / "etcd"


class PrivateEtcd:
    """An etcd on loopback that keeps its data in `folder`. It can be started again, on the same port."""

    def __init__(self, folder: Path) -> None:
        self.port, peer_port = free_ports(2)
        self.data = folder / "etcd"
        self._log = folder / "etcd.log"
        client_url, peer_url = f"http://{LOOPBACK}:{self.port}", f"http://{LOOPBACK}:{peer_port}"
        self._command = [
            str(find_etcd()),
            f"--data-dir={self.data}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--auto-compaction-retention=1",
        ]

    def start(self) -> None:
        """Return once it answers."""
        with self._log.open("wb") as output:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # Nothing is inherited, since etcd refuses a flag that an ETCD_* variable also sets. Its heap is a few
                # MiB, so collecting early is cheap, and keeps a burst of reconnections from growing the process.
                env={"GOGC": "10"},
                start_new_session=True,  # So that Ctrl-C does not reach it before the cluster has drained.
                preexec_fn=die_with_parent,
            )
        deadline = time.monotonic() + _START_TIMEOUT_S
        while _count_members(Registry(LOOPBACK, self.port, "")) is None:
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                last_words = " ".join(self._log.read_text(errors="replace").splitlines()[-2:])
                raise StartupError(f"{self._command[0]} did not start ({last_words}). Name a running one with --etcd.")
            time.sleep(0.05)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def revive(self) -> None:
        """Start it again if it has died. It comes back empty, and the members register again."""
        if self.process.poll() is not None:
            _log.warning("etcd has died. Starting it again")
            shutil.rmtree(self.data, ignore_errors=True)
            try:
                self.start()
            except StartupError as error:
                _log.warning("%s", error)
                time.sleep(_REVIVE_PAUSE_S)


def existing_etcd(address: str, cluster_name: str) -> Registry:
    """Check that the user's etcd answers, and that no other cluster has this name there."""
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        if url.scheme != "http" or not url.hostname:
            raise ValueError
        host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
        registry = Registry(host, url.port or 2379, cluster_name)
    except ValueError:
        raise StartupError(f"--etcd {address} is not an address. Write it as HOST:PORT.") from None
    deadline = time.monotonic() + LEASE_TTL_S + 2  # The records of a cluster that was killed last this long.
    while members := _count_members(registry):
        if time.monotonic() > deadline:
            raise StartupError(f"A cluster named {cluster_name} already uses {address}. Choose another --cluster-name.")
        time.sleep(0.5)
    if members is None:
        raise StartupError(f"etcd does not answer at {address}. Start it, or drop --etcd to use a private one.")
    return registry


def _count_members(registry: Registry) -> int | None:
    try:
        return asyncio.run(registry.count_members())
    except ETCD_ERRORS:
        return None
