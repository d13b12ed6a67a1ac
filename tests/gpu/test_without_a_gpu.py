import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_quantised import FORMS
from tests.gpu.target import ON_GPU

HERE = Path(__file__).parent
ABSENT = ["aetcd", "grpc", "llguidance", "msgspec", "pydantic", "ray", "sortedcontainers", "baton.kernels.native"]
BARE = f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); "


def compiled(folder, tmp_path, *arguments):
    # A process that interprets cannot compile.
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(HERE.parents[1])}
    kernels = json.loads(
        subprocess.check_output([sys.executable, HERE / "compile_kernels.py", folder, *arguments], env=os.environ | own)
    )
    assert all(each["machine_code_bytes"] for each in kernels)
    assert all(
        each["tensor_cores"]
        for each in kernels
        if each["name"] in ("attend", "project", "multiply", "shrink", "expand")
    )
    # sm_86 and sm_89 get sm_80's code, and have the least shared memory.
    assert all(each["shared_bytes"] <= (99 if each["target"] == "sm_80" else 227) << 10 for each in kernels)
    return [(each["target"], each["name"]) for each in kernels]


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_80_and_sm_90(tiny, tmp_path):
    attention = ["rotate_and_store", "attend", "attend", "merge"]
    names = [*attention, "add_norm", "activate", "adjust", "log_weights", "race", *attention]
    names += ["add_norm", "add_norm", "mean_squares", "norm_across_heads", "route", "project", "project", "combine"]
    names += attention * 2  # On 8-bit KV.
    assert compiled(tiny, tmp_path) == [(sm, name) for sm in ("sm_80", "sm_90") for name in names]


@pytest.mark.slow
def test_every_quantised_form_compiles_for_sm_80_and_sm_90(tiny, tmp_path):
    names = ["multiply", "widen"] * len(FORMS)
    names += ["multiply", "add_parts", "multiply", "widen", "route", "project", "project", "combine"]
    assert compiled(tiny, tmp_path, "quantised") == [(sm, name) for sm in ("sm_80", "sm_90") for name in names]


@pytest.mark.slow
def test_heads_of_512_compile_within_the_shared_memory_of_sm_80_and_sm_90(tiny, tmp_path):
    names = ["rotate_and_store", "attend", "attend", "merge"] * 3
    assert compiled(tiny, tmp_path, "gemma") == [(sm, name) for sm in ("sm_80", "sm_90") for name in names]


@pytest.mark.slow
def test_the_lora_kernels_compile_for_sm_80_and_sm_90(tiny, tmp_path):
    names = ["shrink", "expand"] * 2
    assert compiled(tiny, tmp_path, "lora") == [(sm, name) for sm in ("sm_80", "sm_90") for name in names]


@pytest.mark.slow
def test_the_recurrent_layers_kernels_compile_for_sm_80_and_sm_90(tiny, tmp_path):
    names = ["convolve", "recur", "norm_and_gate", "gate", "gate"]
    assert compiled(tiny, tmp_path, "recurrence") == [(sm, name) for sm in ("sm_80", "sm_90") for name in names]


def test_the_benchmark_needs_none_of_the_clusters_libraries():
    script = BARE + "import baton.engine.backends.cuda.triton; runpy.run_module('benchmarks.gpu', run_name='__main__')"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([sys.executable, "-c", script], cwd=HERE.parents[1], env=hidden, capture_output=True)
    assert (ended.returncode, ended.stderr.splitlines()[-1][:34]) == (1, b"The benchmark needs an NVIDIA GPU,")


@pytest.mark.slow
def test_the_tests_are_collected_without_the_clusters_libraries():
    script = BARE + f"runpy.run_path({str(HERE / 'run.py')!r})['run_tests'](['--collect-only', '-q'])"
    own = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ended = subprocess.run([sys.executable, "-c", script], cwd=HERE.parents[1], env=own, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "test_families.py::" in ended.stdout


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the benchmark is of the host alone")
def test_the_hosts_benchmark_runs_and_a_step_of_256_takes_few_launches(tmp_path):
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks.gpu_host"]
    table = subprocess.check_output(command, cwd=HERE.parents[1], env=os.environ | own, text=True)
    launches = [int(line.split("|")[-2]) for line in table.splitlines()[3:]]
    assert len(launches) == 3
    assert all(0 < each <= 25 for each in launches)
