"""Membership in etcd, and gRPC channels between members."""

from baton.cluster._adapter_files import COPY_TIMEOUT_S, order_pull, pull_adapter, serve_adapters
from baton.cluster._admin_client import NoAnswer, call_admin, to_json
from baton.cluster._api_keys import ApiKeys, with_key_file
from baton.cluster._catalogue import change_catalogue, newest_catalogue, restore_catalogue
from baton.cluster._channels import Network
from baton.cluster._credentials import saved_or_new_token, saved_token, token_path
from baton.cluster._etcd_client import ETCD_ERRORS, Etcd, refusal
from baton.cluster._https import HttpsCertificate, with_https_files
from baton.cluster._membership import LEASE_TTL_S, Registration, Registry
from baton.cluster._ports import LOOPBACK, free_ports, host_port, http_url, joined_http_host, listen
from baton.cluster._rollout import Rollout
from baton.cluster._tls import Tls, read_tls
from baton.cluster._trouble import Trouble

__all__ = [
    "COPY_TIMEOUT_S",
    "ETCD_ERRORS",
    "LEASE_TTL_S",
    "LOOPBACK",
    "ApiKeys",
    "Etcd",
    "HttpsCertificate",
    "Network",
    "NoAnswer",
    "Registration",
    "Registry",
    "Rollout",
    "Tls",
    "Trouble",
    "call_admin",
    "change_catalogue",
    "free_ports",
    "host_port",
    "http_url",
    "joined_http_host",
    "listen",
    "newest_catalogue",
    "order_pull",
    "pull_adapter",
    "read_tls",
    "refusal",
    "restore_catalogue",
    "saved_or_new_token",
    "saved_token",
    "serve_adapters",
    "to_json",
    "token_path",
    "with_https_files",
    "with_key_file",
]
