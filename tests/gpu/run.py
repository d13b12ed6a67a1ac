"""Runs the engine's GPU tests and then the benchmarks, from a checkout, with nothing installed or downloaded.

It needs torch, Triton, numpy, safetensors, transformers and pytest. Timing the hand-off and a few of the tests need
Baton's other dependencies too. Arguments go to pytest.
"""

import multiprocessing
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LINK_NEEDS = "aetcd", "grpc", "msgspec", "pydantic", "uvloop", "xxhash"
CLUSTER_NEEDS = (*LINK_NEEDS, "llguidance", "sortedcontainers")
CLUSTER_TESTS = "test_drafts.py", "test_windows.py"


def run_tests(arguments):
    sys.path[0] = str(ROOT)
    # Some distributions install a package called `tests`, which Python would prefer to a folder without __init__.py.
    sys.modules["tests"] = ModuleType("tests")
    sys.modules["tests"].__path__ = [str(HERE.parent)]
    if absent := [name for name in CLUSTER_NEEDS if not find_spec(name)]:
        print(f"{' and '.join(CLUSTER_TESTS)} are left out, because these are not installed: {', '.join(absent)}")
        arguments = [*(f"--ignore={HERE / name}" for name in CLUSTER_TESTS), *arguments]
    # The conftest.py above this folder imports the whole cluster.
    sys.exit(int(pytest.main([str(HERE), f"--confcutdir={HERE}", *arguments])))


def main():
    # In a process that ends, or the GPU memory that torch keeps would crowd the benchmark and count as its own.
    tests = multiprocessing.Process(target=run_tests, args=(sys.argv[1:],))
    tests.start()
    tests.join()
    missed = 0
    for command in "gpu", "gpu int8", "gpu fp8", "gpu_experts", "gpu_quantised":
        missed = subprocess.call([sys.executable, "-m", *f"benchmarks.{command}".split()], cwd=ROOT) or missed
    if absent := [name for name in LINK_NEEDS if not find_spec(name)]:
        print(f"The hand-off is not timed, because these are not installed: {', '.join(absent)}")
    else:
        missed = subprocess.call([sys.executable, "-m", "benchmarks.link", "cuda"], cwd=ROOT) or missed
    sys.exit(tests.exitcode or missed)


if __name__ == "__main__":
    main()
