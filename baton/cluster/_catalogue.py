"""The catalogue of LoRA adapters in etcd: controllers change it, and hosts put it back whenever it is lost.

It hangs on the lease of whichever host last put it back. So it lasts as long as any host does, and no longer.
"""

from collections.abc import Callable, Iterable

import aetcd
import msgspec

from baton.cluster._membership import Registry
from baton.protocol import Adapter, Catalogue, Record


def newest_catalogue(known: Catalogue, records: Iterable[Record | None]) -> Catalogue:
    """A head that restarts first writes its own, which is older than that of the other hosts."""
    same = (record for record in records if isinstance(record, Catalogue) and record.id == known.id)
    return max([known, *same], key=lambda each: each.version)


async def restore_catalogue(registry: Registry, client: aetcd.Client, lease_id: int, known: Catalogue) -> None:
    """Write `known`, unless etcd has one as new."""
    key, value = registry.encode(known)
    entry, steps = await client.get(key), client.transactions
    stored = entry and registry.decode(key, entry.value)
    if known.version > (stored.version if isinstance(stored, Catalogue) else 0):
        is_unchanged = steps.mod(key) == (entry.mod_revision if entry else 0)
        await client.transaction([is_unchanged], [steps.put(key, value, lease_id)], [])


async def change_catalogue(
    registry: Registry, known: Catalogue, change: Callable[[dict[str, Adapter]], None]
) -> Catalogue:
    """`change` edits the adapters by their names, and may be called again with fresher ones. Raise ETCD_ERRORS."""
    key = registry.key(Catalogue, known.id)
    async with registry.etcd.connect() as client:
        steps = client.transactions
        while entry := await client.get(key):
            old = newest_catalogue(known, [registry.decode(key, entry.value)])
            change(adapters := {each.name: each for each in old.adapters})
            new = msgspec.structs.replace(old, version=old.version + 1, adapters=tuple(adapters.values()))
            put = steps.put(*registry.encode(new), entry.lease)
            if (await client.transaction([steps.mod(key) == entry.mod_revision], [put], []))[0]:
                return new
    raise TimeoutError("No host has put the catalogue back yet")
