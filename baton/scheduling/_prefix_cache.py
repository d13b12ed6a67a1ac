"""Finds the blocks that already hold the start of a sequence."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

from baton.scheduling._block_hash import block_content, block_hash, root_hash


class Link(NamedTuple):
    """One cached block, as a link in the chain of its sequence's blocks."""

    copies: list[int]  # Several blocks while sequences that each computed these tokens hold theirs.
    hash: int
    depth: int  # Blocks in the chain, this one included.
    content: bytes  # Its tokens.
    # Identities are never reused, so equal tokens under the same parent mean an equal prefix, whatever the hashes do.
    identity: int | str
    parent: int | str

    @property
    def block(self) -> int:
        return self.copies[0]


def _root(cache_salt: str) -> Link:
    return Link(copies=[], hash=root_hash(cache_salt), depth=0, content=b"", identity=cache_salt, parent="")


class PrefixCache:
    """An index of full blocks. The pool decides when one is evicted.

    Every copy of a link is indexed, so that no part of a chain is lost while some sequence holds it.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._by_hash: dict[int, Link] = {}
        self._by_block: dict[int, Link] = {}
        self._identities = count()
        self._changes: dict[int, bool] = {}
        self.on_forget: Callable[[Link], None] = lambda link: None

    def copies(self, block: int) -> list[int]:
        """The cached blocks that have this one's place in a chain, itself included."""
        return link.copies if (link := self._by_block.get(block)) else []

    def link_of(self, block: int) -> Link | None:
        return self._by_block.get(block)

    def candidate(self, digest: int) -> Link | None:
        """Only `match` confirms a hit."""
        return self._by_hash.get(digest)

    def hashes(self) -> Iterable[int]:
        return self._by_hash.keys()

    def take_changes(self) -> dict[int, bool]:
        """Return the hashes added (True) and evicted (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def match(self, tokens: list[int], cache_salt: str) -> list[Link]:
        """Find the longest cached chain. It leaves out the last token, whose logits are needed."""
        chain, tip = [], _root(cache_salt)
        while (tip.depth + 1) * self._block_size < len(tokens):
            link = self._look_up(tip, tokens)[2]
            if link is None:
                break
            chain.append(tip := link)
        return chain

    def extend(self, tip: Link | None, tokens: list[int], blocks: list[int], computed: int, cache_salt: str) -> Link:
        """Index a sequence's full blocks beyond `tip`, and return its new tip."""
        tip = tip or _root(cache_salt)
        while (tip.depth + 1) * self._block_size <= computed:
            digest, content, link = self._look_up(tip, tokens)
            if link is None:
                if rival := self._by_hash.get(digest):
                    self._forget(rival)
                link = self._by_hash[digest] = Link(
                    [], digest, tip.depth + 1, content, next(self._identities), tip.identity
                )
                self._changes[digest] = True
            link.copies.append(blocks[tip.depth])
            self._by_block[blocks[tip.depth]] = link
            tip = link
        return tip

    def evict(self, block: int) -> None:
        if link := self._by_block.pop(block, None):
            link.copies.remove(block)
            if not link.copies:
                self._forget(link)

    def clear(self) -> int:
        """Forget every link, and return how many there were. What a running sequence adds later has no root."""
        links = list(self._by_hash.values())
        for link in links:
            self._forget(link)
        return len(links)

    def _forget(self, link: Link) -> None:
        for block in link.copies:
            del self._by_block[block]
        del self._by_hash[link.hash]
        self._changes[link.hash] = False
        self.on_forget(link)

    def _look_up(self, parent: Link, tokens: list[int]) -> tuple[int, bytes, Link | None]:
        content = block_content(tokens, parent.depth * self._block_size, self._block_size)
        digest = block_hash(parent.hash, content)
        link = self._by_hash.get(digest)
        confirmed = link is not None and link.parent == parent.identity and link.content == content
        return digest, content, link if confirmed else None
