"""Names for blocks of tokens, the same in every process. They only find candidates: a cache confirms each hit."""

from collections.abc import Iterator

import xxhash


def root_hash(cache_salt: str) -> int:
    return xxhash.xxh3_64_intdigest(cache_salt.encode())


def block_hash(parent_hash: int, tokens: tuple[int, ...]) -> int:
    # Python randomises the hashes of strings, but not those of integers or tuples of them.
    return hash((parent_hash, tokens))


def prompt_hashes(prompt: list[int], block_size: int, cache_salt: str) -> Iterator[int]:
    """Hash the blocks that a hit could cover, which leaves out the prompt's last token."""
    last = root_hash(cache_salt)
    for start in range(0, len(prompt) - block_size, block_size):
        last = block_hash(last, tuple(prompt[start : start + block_size]))
        yield last
