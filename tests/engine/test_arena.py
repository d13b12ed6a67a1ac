"""Engines that share their packed weights."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from baton.core import StartupError
from baton.engine import SharedArena
from baton.engine.backends.cpu import _arena
from baton.engine.backends.cpu._arena import Part
from baton.hardware import cpu_kernels, shared_dtypes
from tests.engine.driving import make_engine, matrix, piece, random_tokens

pytestmark = pytest.mark.skipif(not shared_dtypes(), reason="this system has no memfd")

HALF_WAY = """
import fcntl, os, sys
fcntl.lockf(int(sys.argv[1]), fcntl.LOCK_EX, 1, 0)
os.pwrite(int(sys.argv[1]), b"\\xff" * 100, 64)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def memory():
    yield (descriptor := os.memfd_create("test-arena"))
    os.close(descriptor)


def logits(folder, **settings):
    return make_engine(folder, **settings).logits([piece(random_tokens(16), 0, 16, [0])])


def pack(arena, values):
    return arena.pack(matrix(values), lambda into: into.copy_(values), Part(tuple(values.shape), values.dtype))[0]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("dtype", shared_dtypes())
@pytest.mark.parametrize("kernel", cpu_kernels())
def test_a_second_engine_packs_nothing_and_both_equal_one_that_is_alone(tiny, memory, caplog, kernel, dtype, seed):
    settings, packed = {"kernel": kernel, "dtype": dtype, "dummy_seed": seed}, []
    for turn in range(2):
        arena = SharedArena(memory, lambda turn=turn: packed.append(turn))
        assert torch.equal(logits(tiny, arena=arena, **settings), logits(tiny, **settings))
    assert set(packed) == {0}
    assert "does not use" not in caplog.text


def test_an_engine_packs_the_rest_beside_a_frozen_packer_and_its_matrix_once_it_is_killed(tiny, memory):
    is_waiting, packed = threading.Event(), []

    class Watched(SharedArena):
        def finish(self):
            is_waiting.set()
            super().finish()

    command, pipe = [sys.executable, "-c", HALF_WAY, str(memory)], subprocess.PIPE
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[memory]) as packer:
        packer.stdout.readline()
        found = pool.submit(logits, tiny, arena=Watched(memory, lambda: packed.append(is_waiting.is_set())))
        assert is_waiting.wait(60)
        with pytest.raises(TimeoutError):
            found.result(0.1)
        packer.kill()
    assert torch.equal(found.result(), logits(tiny))
    assert packed.count(True) == 1 < packed.count(False)


def test_a_matrix_that_was_read_from_a_changing_file_is_packed_again(memory):
    def changed():
        raise StartupError("It changed.")

    with pytest.raises(StartupError, match="It changed"):
        pack(SharedArena(memory, changed), torch.zeros(4, 4) + 7)
    assert torch.equal(pack(SharedArena(memory, lambda: None), torch.eye(4)), torch.eye(4))


def test_another_matrix_in_the_same_place_is_refused(memory):
    held = pack(SharedArena(memory, lambda: None), torch.eye(4))
    with pytest.raises(StartupError, match="holds other weights in the place of weight"):
        pack(SharedArena(memory, lambda: None), torch.ones(2, 8))
    assert torch.equal(held, torch.eye(4))


def test_matrices_lie_end_to_end_across_mappings_and_none_stays_writable(memory, monkeypatch):
    monkeypatch.setattr(_arena, "_MAPPING_BYTES", 1 << 20)
    arena, values = SharedArena(memory, lambda: None), [torch.randn(rows, 999) for rows in (1, 500, 30, 1500, 2, 700)]
    packed = [pack(arena, each) for each in values]
    arena.finish()
    assert all(map(torch.equal, packed, values))
    assert os.fstat(memory).st_size == 12 << 20  # 10.4 MiB, in whole huge pages.
    mappings = psutil.Process().memory_maps(grouped=False)
    assert {each.perms for each in mappings if "test-arena" in each.path} == {"r--s"}
