"""Runs a private Ray on loopback that calls no other host."""

import contextlib
import logging
import os
import secrets
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from baton.core._errors import BatonError
from baton.launch._processes import children_in_own_sessions, has_child

_OBJECT_STORE_BYTES = 80 << 20  # Ray's least. No request passes through it.


def _environment(home: Path) -> dict[str, str]:
    return {
        # Ray's head asks cloud metadata addresses unless its HOME holds ray_bootstrap_config.yaml.
        "HOME": str(home),
        # These default to places under the user's HOME.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "HF_HUB_OFFLINE": "1",  # The model is on disk by now.
        "TRANSFORMERS_VERBOSITY": "error",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        # Despite its name, this keeps any single host on 127.0.0.1. Ray reads it on import.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Whoever reaches Ray can run code, and loopback is open to every user of the host.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Baton sizes its own memory and assigns its own devices.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        # Or every process exits a minute after Ray's head does, though serving needs no head.
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**8),
        # Or the head keeps a record of every liveness check.
        "RAY_task_events_report_interval_ms": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_COLOR_PREFIX": "0",
        # Or oneDNN keeps megabytes for each number of rows that it has ever multiplied.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",
        "LRU_CACHE_CAPACITY": "16",
        # Or glibc maps and unmaps every KV frame.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    }


@contextlib.contextmanager
def private_ray(folder: Path, namespace: str) -> Iterator[None]:
    """This changes the process's environment and directory for good. Resolve the user's paths before it."""
    assert "ray" not in sys.modules, "Ray was imported before its environment was set"
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(_environment(home))
    # Workers put this directory first on sys.path, where a user's controller.py would shadow ours.
    os.chdir(home)
    import ray

    try:
        with children_in_own_sessions():
            ray.init(
                address="local",
                namespace=namespace,
                num_cpus=0,
                num_gpus=0,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _temp_dir=str(folder),
            )
        yield
    finally:
        if head_is_up() and has_child("raylet"):
            ray.shutdown()


def head_is_up() -> bool:
    """Without its head, Ray can place nothing, and many of its calls block for a minute."""
    return has_child("gcs_server", or_frozen=False)


def check_raylet() -> None:
    """Every actor dies with the raylet, and none can be placed again."""
    if not has_child("raylet"):
        raise BatonError("Ray's raylet has died, and the cluster with it. Run `baton up` again.")
