"""What a node keeps when it takes the other role. Pure code."""

from dataclasses import replace

from baton.settings import SchedulerConfig


def switched_config(built: SchedulerConfig, wanted: SchedulerConfig) -> SchedulerConfig:
    """The `wanted` settings, as far as a node can take them whose memory was laid out for the `built` ones.

    Its pools stay as they are, its steps grow no larger, and it has a draft model only if it started with one.
    """
    budget = min(built.budget, wanted.budget)
    chunks = [size for size in (built.chunk_size, wanted.chunk_size) if size]
    lacks_model = bool(wanted.speculation and wanted.speculation.model and not built.speculation)
    return replace(
        wanted,
        num_blocks=built.num_blocks,
        block_size=built.block_size,
        window=built.window,
        window_blocks=built.window_blocks,
        state_slots=built.state_slots,
        budget=budget,
        max_num_seqs=min(built.max_num_seqs, wanted.max_num_seqs),
        chunk_size=min(budget, *chunks) if chunks else None,
        graph_tokens=min(budget, wanted.graph_tokens),
        speculation=None if lacks_model else wanted.speculation,
    )
