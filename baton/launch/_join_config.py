"""What a head tells the hosts that join it."""

import hmac
from importlib.metadata import version
from typing import Any, Self

import msgspec
from msgspec import structs

from baton.core import StartupError
from baton.protocol import Fingerprint, head_pb2
from baton.settings import HeadSettings, HostSettings, JoinSettings, KvTransport, Settings


def installed_version() -> str:
    """That of the next start, which differs from VERSION after an upgrade in place."""
    return version("baton-serve")


VERSION = installed_version()

_EACH_HOSTS_OWN = {*HostSettings.model_fields, "node_address", "prefill", "decode", "controllers"}


class JoinConfig(msgspec.Struct, frozen=True):
    """A head that is started again as it was gives one that matches, and then no other host is disturbed."""

    settings: dict[str, Any]
    fingerprint: Fingerprint
    has_token: bool
    private_etcd: str | None  # HOST:PORT.
    etcd_secret: str | None
    kv_transport: KvTransport = "grpc"  # What the head chose. `settings` has what it was asked for.
    commit: str | None = None  # Of a model from the hub.

    @property
    def etcd(self) -> tuple[object, ...]:
        """Hosts see each other's records only if this is the same."""
        return self.private_etcd, self.etcd_secret, self.settings.get("etcd"), self.settings.get("cluster_name")

    def with_generation(self, token: str | None) -> Self:
        """Put a name for the whole config in its fingerprint. etcd shows it, so it must not give away a secret."""
        hidden = () if token else ("api_key", "etcd")  # With one of these and no token, no host can join.
        settings = {name: value for name, value in self.settings.items() if name not in hidden}
        content = msgspec.json.encode(structs.replace(self, settings=settings, commit=None), order="sorted")
        generation = f"{VERSION}-{hmac.digest((token or '').encode(), content, 'sha256').hex()[:12]}"
        return structs.replace(self, fingerprint=structs.replace(self.fingerprint, generation=generation))

    def matches(self, other: Self) -> bool:
        """A new commit with the same fingerprint, such as one that edits the model's card, changes nothing."""
        return structs.replace(self, commit=other.commit) == other

    @staticmethod
    def shared(settings: Settings) -> dict[str, Any]:
        return settings.model_dump(mode="json", exclude=_EACH_HOSTS_OWN, exclude_unset=True)

    def settings_for(self, own: JoinSettings, *, on_loopback: bool = True) -> HeadSettings:
        """Unlike a head, a host that joins may have no controller."""
        heads = HeadSettings(**self.settings)
        if self.kv_transport == "nixl" and heads.kv_transport == "auto" and not on_loopback:
            raise StartupError(
                "The head chose NIXL, which has no authentication, because it listens only on loopback. Give this "
                "host --node-address 127.0.0.1, or give the head --kv-transport grpc or --kv-transport nixl."
            )
        owns = own.model_dump(exclude={"decode"} if own.leaves_decode_open else None, exclude_none=True)
        return heads.model_copy(update=owns | {"kv_transport": self.kv_transport}).sized(own.tensor_parallel_size)

    def to_message(self) -> head_pb2.Terms:
        return head_pb2.Terms(version=VERSION, content=msgspec.msgpack.encode(self))

    @classmethod
    def from_message(cls, message: head_pb2.Terms) -> Self:
        if message.version != VERSION:
            raise StartupError(f"The head runs Baton {message.version}, and this host {VERSION}. Install the same.")
        return msgspec.msgpack.decode(message.content, type=cls)
