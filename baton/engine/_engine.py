"""One copy of the model with its KV cache: slices go in, and samples come out."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from baton.core import GraphRule, GuideMaker, KVDtype, OnLayer, Sample, Shard, Slice, StartupError
from baton.engine._batch import Batch, Limits
from baton.engine._cache import PagedCache
from baton.engine._lora import Adapters
from baton.engine._model import Model
from baton.engine._profile import StepProfile
from baton.engine._sampler import results
from baton.engine._sharding import split_model
from baton.engine._states import StatePool
from baton.engine._weights import Checkpoint, DummyWeights, Source
from baton.engine.backends import Backend
from baton.engine.backends.cpu import Arena, Lending, cpu_backend
from baton.engine.backends.cuda import DeviceCache, DeviceStates, Tiling, is_out_of_memory, open_device
from baton.engine.backends.reference import TorchBackend
from baton.hardware import cpu_kernels, gpu_memory_bytes, kernels, logit_rows
from baton.models import AdapterStore, ModelSpec, as_stored

if TYPE_CHECKING:
    from baton.engine.backends.cuda.triton import GpuRunner


class Engine:
    """A `StepRunner`. Build it on the thread that will run it, since torch's thread count belongs to a thread."""

    def __init__(
        self,
        folder: Path,
        *,
        dtype: str,
        device: str,
        kernel: str,
        block_size: int,
        num_blocks: int,
        max_model_len: int,
        threads: int,
        window_blocks: int = 0,
        state_slots: int = 1,
        kv_dtype: KVDtype = "auto",
        dummy_seed: int | None = None,
        quantization: str | None = None,
        budget: int = 2048,
        max_num_seqs: int = 256,
        graphs: GraphRule | None = None,
        shard: Shard | None = None,
        profile: bool = False,
        weights: Source | None = None,
        arena: Arena | None = None,
        lending: Lending | None = None,
        with_guides: bool = True,
        adapters: AdapterStore | None = None,
        max_loras: int = 1,
    ) -> None:
        """`budget` is the most tokens that a step will hold. `weights` stand in for the folder's.

        A step's slices may name up to `max_loras` of the `adapters` between them.
        With `window_blocks`, the windowed layers have a pool of that size, and each slice needs a table for it.
        If the model has recurrent layers, their pool has `state_slots`, and each slice names its slots.
        """
        spec = ModelSpec.read(folder)
        weights = weights or (Checkpoint(folder) if dummy_seed is None else DummyWeights(spec, dummy_seed))
        spec = as_stored(spec, folder) if isinstance(weights, Checkpoint) else spec
        self.spec = spec = spec.quantised_as(quantization)
        where = _find_device(device)
        self.kernel = _choose_kernel(kernel, where, dtype)
        state_slots *= bool(spec.recurrence)
        self._limits = Limits(block_size, num_blocks, max_model_len, spec.vocab_size, window_blocks, state_slots)
        torch.set_num_threads(threads)
        self._claimed: Callable[[], AbstractContextManager[None]] = lending.claimed if lending else nullcontext
        shard = shard or Shard()
        self._arena = arena or Arena()
        self._samples = shard.rank == 0
        split = split_model(spec, shard, where)
        shape = replace(split.spec.kv_shape(dtype), window=spec.window if window_blocks else None, kv_dtype=kv_dtype)
        pool_gib = shape.pool_bytes(num_blocks, window_blocks) * block_size / 2**30
        pool_gib += state_slots * shape.state.slot_bytes / 2**30 if shape.state else 0
        pool_flags = "--num-blocks" if where.type == "cpu" else "--gpu-memory-utilization or --num-blocks"
        with (
            self._claimed(),
            _fitting(
                f"The weights and a KV pool of {pool_gib:.1f} GiB do not fit in the memory of {device}",
                f"Use a smaller pool (lower {pool_flags}), fewer nodes or a smaller model",
                also=(OSError, OverflowError, MemoryError),
            ),
        ):
            self._device = open_device(where)
            if where.type == "cpu" and self.kernel != "triton":
                self.cache = PagedCache(shape, block_size, num_blocks, where, window_blocks)
                self.cache.states = StatePool(shape.state, state_slots) if shape.state else None
            else:
                self.cache = DeviceCache(shape, block_size, num_blocks, self._device, window_blocks)
                self.cache.states = DeviceStates(shape.state, state_slots, self._device) if shape.state else None
            backend = self._backend(split.spec, threads)
            self._profile = StepProfile(backend, where) if profile else None
            backend = self._profile or backend
            self._adapters = (
                Adapters(adapters, max_loras, budget, backend, self._device, getattr(torch, dtype))
                if adapters
                else None
            )
            self._model = Model(spec, weights, split, backend, where, max_model_len, self._adapters)
            self._arena.finish()
        if isinstance(weights, Checkpoint) and self._samples:
            weights.warn_of_unused(spec)
        # Now, because building them holds the GIL, and would stall the running streams at the first schema.
        self.guides = _guides(folder, spec) if self._samples and with_guides else None
        split.connect()
        self._gpu: GpuRunner | None = None
        if self.kernel == "triton":
            from baton.engine.backends.cuda import triton

            # A profile times each operation, which a graph would hide.
            rule = graphs if graphs and not profile else GraphRule(0)
            tiling = Tiling.of(split.spec, shape.item_bytes, self._device.processors, max_num_seqs)
            with _fitting(
                f"A step of {budget} tokens does not fit on {device} beside a KV pool of {pool_gib:.1f} GiB",
                f"Lower --max-num-batched-tokens (--max-model-len without chunked prefill), {pool_flags}",
            ):
                self._gpu = triton.GpuRunner(
                    self._model, self._device, rule, tiling, self._limits, budget, self._samples
                )

    @property
    def graph_steps(self) -> int:
        return self._gpu.graph_steps if self._gpu else 0

    @torch.no_grad()
    def run(self, slices: Sequence[Slice], on_layer: OnLayer | None = None) -> list[list[Sample]]:
        """Return, for each slice, a sample for each position that it scores, and then one for each of its choices.

        Every rank of a node must run the same slices. Only rank 0 samples, and the others return empty lists.
        """
        on_queued = on_layer and (lambda layers: self._device.when_done(partial(on_layer, layers)))
        with self._claimed(), self._profile.step(slices) if self._profile else nullcontext(), self._device.step():
            self._select_adapters(slices)
            if self._gpu and slices:
                return self._gpu.run(slices, on_queued)
            groups = self._hidden_states(slices, on_queued).split(logit_rows(self.spec.vocab_size))
            if not self._samples:
                for group in groups:
                    self._model.head(group)
                return [[] for _ in slices]
            rows = (row for group in groups for row in self._model.head(group).cpu().numpy())
            return [results(rows, piece) for piece in slices]

    @torch.no_grad()
    def logits(self, slices: Sequence[Slice]) -> torch.Tensor:
        """Compute the slices, and return a row of logits, on the CPU, for each score and each slice with choices."""
        with self._device.step():
            self._select_adapters(slices)
            return self._model.head(self._hidden_states(slices)).float().cpu()

    def _select_adapters(self, slices: Sequence[Slice]) -> None:
        if self._adapters:
            self._adapters.select(slices)

    def _hidden_states(self, slices: Sequence[Slice], on_queued: OnLayer | None = None) -> torch.Tensor:
        if not slices:
            dtype = self.cache.pages.dtype if self._gpu else torch.float32
            return torch.empty(0, self.spec.hidden_size, dtype=dtype, device=self._device.where)
        if self._gpu:
            return self._gpu.hidden_states(slices)
        (limits := self._limits).check(slices)
        batch = Batch.of(slices, limits.block_size, limits.num_blocks, self._device.where, limits.window_blocks)
        batch.states.extend(limits.state_spans(slices))
        return self._model.hidden_states(batch, on_queued)

    def _backend(self, spec: ModelSpec, threads: int) -> Backend:
        if self.kernel == "triton":
            # Late, since Triton may not be installed.
            from baton.engine.backends.cuda.triton import TritonBackend, check_toolchain

            if self._device.where.type == "cuda":
                check_toolchain()
            return TritonBackend(spec, self.cache)
        if self._device.where.type == "cpu":
            return cpu_backend(spec, self.cache, self.kernel, threads, self._arena)
        return TorchBackend(spec, self.cache, self.cache.pages.dtype)


@contextmanager
def _fitting(problem: str, fix: str, also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, also)):
            raise
        cause = str(error).split("\n")[0].split(". ")[0]  # torch goes on for a paragraph.
        raise StartupError(f"{problem}: {cause}. {fix}.") from error


def _guides(folder: Path, spec: ModelSpec) -> GuideMaker | None:
    if not (folder / "tokenizer.json").exists():
        return None
    # Late, so that the engine's tests and benchmark run on a machine without llguidance.
    from baton.engine._guide import Guides
    from baton.models.vocabulary import load_vocabulary

    vocabulary = load_vocabulary(folder, spec.eos_token_ids)
    return Guides(vocabulary, spec.vocab_size) if vocabulary else None


def _find_device(name: str) -> torch.device:
    usable = ["cpu"] if name == "cpu" else ["cpu", *(f"cuda:{index}" for index in range(len(gpu_memory_bytes())))]
    if name not in usable:
        raise StartupError(f"torch cannot use the device {name!r} on this machine. Use one of: {', '.join(usable)}.")
    return torch.device(name)


def _choose_kernel(wanted: str, device: torch.device, dtype: str) -> str:
    usable = kernels(device.type)
    if wanted == "auto":
        return usable[0]
    # Triton's interpreter runs on a CPU, for tests. Its bfloat16 arithmetic is wrong.
    interprets = wanted == "triton" and dtype == "float32" and os.environ.get("TRITON_INTERPRET") == "1"
    if wanted in usable or interprets:
        return wanted
    fix = f"Use one of: auto, {', '.join(usable)}."
    if device.type == "cpu" and not cpu_kernels():
        fix += " The compiled kernels are not built: install a C compiler, then install Baton again."
    raise StartupError(f"The kernel {wanted!r} cannot run on this machine's {device}. {fix}")
