"""Runs a host's private Ray, on loopback and calling no other host, or connects to the user's."""

import contextlib
import logging
import math
import os
import secrets
import site
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import psutil

from baton.core import RestartNeeded, StartupError
from baton.launch._address import is_loopback, split_address
from baton.launch._cache_folder import cache_folder
from baton.launch._fork_server import ForkServer
from baton.launch._lean_ray import LEAN_VARIABLES, lean_ray
from baton.launch._processes import children_by_name, children_in_own_sessions, status_of
from baton.launch._ray_logs import trim_logs
from baton.settings import Settings

_OBJECT_STORE_BYTES = 80 << 20  # Ray's least. No request passes through it.
_CONNECT_TIMEOUT_S = 5
_INIT_TIMEOUT_S = 120
_CALL_TIMEOUT_S = 45
_SHUTDOWN_TIMEOUT_S = 10
_TRIM_EVERY_S = 60
# Despite its name, this keeps Ray on 127.0.0.1. Ray reads it on import.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_FOR_THIS_PROCESS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
    # Or every process exits a minute after Ray's head does, though serving needs no head.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**8),
    # Under `uv run`, Ray would start each worker with that command line, but in another directory.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}
_FOR_MEMBERS = {
    "HF_HUB_OFFLINE": "1",  # The model is on disk by now.
    "TRANSFORMERS_VERBOSITY": "error",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # Baton assigns its own devices.
    # Or oneDNN keeps megabytes for each number of rows that it has ever multiplied.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",
    "LRU_CACHE_CAPACITY": "16",
    # Or glibc maps and unmaps every KV frame.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}

# A private Ray's workers inherit the whole environment but these.
_WITHHELD = (
    # OpenMP would pin the fork server as it imports torch, and so every node to the same cores.
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    # Within a job of another Ray, these ask for a runtime environment, which only an agent could prepare.
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_RUNTIME_ENV_HOOK",
)
# Another's get these of it.
_PASSED_ON = ("CUDA_", "NCCL_", "UCX_", "TORCH_", "PYTORCH_", "TRITON_", "GRPC_", "OTEL_")


class Ray:
    """Only a private Ray, which has a `session` folder here, has processes and files that can be watched."""

    def __init__(self, session: Path | None) -> None:
        self._session = session
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ray")
        self._processes = children_by_name() if session else {}
        self._files = [Path.cwd(), *session.glob("*"), *session.glob("sockets/*")] if session else []
        self._trimmed_s = time.monotonic()
        self._call_began_s = math.inf

    def ask(self, call: Callable[[], object]) -> Future[None]:
        """Calls run in order on a thread of their own, since a sick Ray can block one for ever."""

        def timed() -> None:
            self._call_began_s = time.monotonic()
            try:
                call()
            finally:
                self._call_began_s = math.inf

        return self._thread.submit(timed)

    def needs(self, path: Path) -> None:
        """No member can start once this is deleted."""
        self._files.append(path)

    def ailment(self) -> str | None:
        """Say what may keep it from starting a member, though those that run are not affected."""
        if self._session:
            if (head := status_of(self._processes.get("gcs_server"))) == psutil.STATUS_ZOMBIE:
                return "Ray's head is down"
            if head == psutil.STATUS_STOPPED:
                return "Ray's head is frozen"
            if status_of(self._processes.get("raylet")) == psutil.STATUS_STOPPED:
                return "Ray's raylet is frozen"
        if time.monotonic() - self._call_began_s > _CALL_TIMEOUT_S:
            return "Ray does not answer"
        return None if all(map(os.path.exists, self._files)) else "This host's temporary files have been deleted"

    def check_raylet(self) -> None:
        """Every actor dies with the raylet, and the raylet with either of its agents."""
        if self._session and status_of(self._processes.get("raylet")) == psutil.STATUS_ZOMBIE:
            raise RestartNeeded("Ray's raylet has died, or one of its agents, and this host's members with it.")

    def trim_logs(self) -> None:
        if self._session and time.monotonic() > self._trimmed_s + _TRIM_EVERY_S:
            self._trimmed_s = time.monotonic()
            trim_logs(self._session / "logs")

    def leave(self) -> None:
        with contextlib.suppress(RestartNeeded):
            self.check_raylet()
            if not self.ailment():
                wait([self.ask(sys.modules["ray"].shutdown)], _SHUTDOWN_TIMEOUT_S)


def prepare_for_ray(folder: Path, settings: Settings) -> None:
    """This changes the process's environment and directory for good. Resolve the user's paths before it.

    No connection may be opening meanwhile: gRPC's threads then read variables, and can crash if one is being added.
    """
    assert "ray" not in sys.modules, "Ray was imported before its environment was set"
    home = folder / "home"
    home.mkdir()
    # Workers put this directory first on sys.path, where a user's controller.py would shadow ours.
    os.chdir(home)
    for name in [name for name in os.environ if name.startswith("BATON_")]:
        del os.environ[name]  # Some are secrets, and Ray's processes have no use for any.
    os.environ.update(_FOR_THIS_PROCESS)
    if not settings.ray_address:
        _set_variables(home)


@contextlib.contextmanager
def connected_to_ray(folder: Path, settings: Settings) -> Iterator[Ray]:
    """After `prepare_for_ray`."""
    if settings.ray_address:
        _connect(cluster := Ray(None), settings.ray_address, settings.cluster_name)
    else:
        forks = ForkServer(folder, ["baton.launch.supervision", *["baton.engine"] * bool(settings.ranks)])
        _start(folder, forks, settings.cluster_name)
        cluster = Ray(folder / "session_latest")
    try:
        yield cluster
    finally:
        cluster.leave()


def _set_variables(home: Path) -> None:
    # Ray's head asks cloud metadata addresses unless its HOME holds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    own = {
        "HOME": str(home),
        # These default to places under the user's HOME.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(cache_folder().parent),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR") or str(cache_folder() / "triton"),
        # Whoever reaches Ray can run code, and loopback is open to every user of the host.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # At Ray's own 15, any busy process on the host would starve the members.
        "RAY_memory_monitor_refresh_ms": "0",  # Baton sizes its own memory.
        "RAY_task_events_report_interval_ms": "0",  # Nothing reads them.
        # Or the head kills every member once the raylet has been frozen for a minute.
        "RAY_health_check_failure_threshold": str(10**9),
        # Or importing numpy starts threads in the fork server. Each node sets its own number.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    os.environ.update(own | LEAN_VARIABLES | _ON_LOOPBACK | _FOR_MEMBERS)
    for name in _WITHHELD:
        os.environ.pop(name, None)


def _start(folder: Path, forks: ForkServer, namespace: str) -> None:
    import ray

    with children_in_own_sessions(), lean_ray(forks.launcher):
        ray.init(
            address="local",
            namespace=namespace,
            num_cpus=0,
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )
    forks.wait()


def _connect(cluster: Ray, address: str, namespace: str) -> None:
    host, port = split_address(address, 6379, "--ray-address")
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()  # Ray itself would try for minutes.
    except OSError as error:
        raise StartupError(f"Ray does not answer at {address}. Start it, or drop --ray-address.") from error
    if is_loopback(host):
        os.environ.update(_ON_LOOPBACK)
    import ray

    variables = _FOR_MEMBERS | {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    variables["XDG_CACHE_HOME"] = str(cache_folder().parent)  # Which spares a node hashing the weights again.
    init = partial(
        ray.init, address, namespace=namespace, runtime_env={"env_vars": variables}, logging_level=logging.ERROR
    )
    # On this thread, a frozen Ray would put off Ctrl-C.
    if wait([connecting := cluster.ask(init)], _INIT_TIMEOUT_S).not_done:
        raise StartupError(f"Ray does not answer at {address}, though the port is open. Check that it is Ray's head.")
    try:
        connecting.result()
    except Exception as error:  # Ray's errors here share no base class.
        raise StartupError(
            f"The Ray at {address} cannot be used: {str(error).strip().splitlines()[0].rstrip('.')}. This host must be "
            "one of its nodes, with the same Ray and Python, and with its RAY_AUTH_MODE and RAY_AUTH_TOKEN."
        ) from error
