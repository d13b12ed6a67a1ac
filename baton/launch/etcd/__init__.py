"""A host's dealings with etcd: running a private one, getting in, and keeping its own records."""

from baton.launch.etcd._access import check_name_is_free, has_head, private_secret, private_tls, users_etcd
from baton.launch.etcd._host_registration import HostRegistration
from baton.launch.etcd._host_rollout import HostRollout, running_commit
from baton.launch.etcd._server import PrivateEtcd

__all__ = [
    "HostRegistration",
    "HostRollout",
    "PrivateEtcd",
    "check_name_is_free",
    "has_head",
    "private_secret",
    "private_tls",
    "running_commit",
    "users_etcd",
]
