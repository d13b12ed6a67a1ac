"""Which nodes have cached which blocks, as their reports say. It only steers dispatch, so it may be wrong."""

from collections.abc import Iterable

from baton.core._block_hash import prompt_hashes


class CacheIndex:
    def __init__(self) -> None:
        self._holders: dict[int, set[str]] = {}
        self._block_sizes: dict[str, int] = {}

    def add(self, node_id: str, block_size: int) -> None:
        self._block_sizes[node_id] = block_size

    def remove(self, node_id: str) -> None:
        del self._block_sizes[node_id]
        self.update(node_id, added=(), evicted=list(self._holders))

    def update(self, node_id: str, added: Iterable[int], evicted: Iterable[int]) -> None:
        for digest in added:
            self._holders.setdefault(digest, set()).add(node_id)
        for digest in evicted:
            if holders := self._holders.get(digest):
                holders.discard(node_id)
                if not holders:
                    del self._holders[digest]

    def cached_tokens(self, prompt: list[int], cache_salt: str) -> dict[str, int]:
        """Say how much of a prompt each node holds, leaving out those that hold none."""
        cached: dict[str, int] = {}
        for block_size in set(self._block_sizes.values()):
            chain = []
            for digest in prompt_hashes(prompt, block_size, cache_salt):
                if digest not in self._holders:
                    break
                chain.append(self._holders[digest])
            # Caches evict chains from their ends, so a node holds all that comes before its deepest block.
            deeper: set[str] | None = None
            for depth in range(len(chain), 0, -1):
                holders = chain[depth - 1]
                if deeper is None or len(holders) != len(deeper):
                    cached = dict.fromkeys(holders, depth * block_size) | cached
                deeper = holders
        return cached
