"""Every setting, with its default and its help. A field is a flag, a key in the config file and a variable."""

from baton.settings._hosts import (
    CredentialSettings,
    HeadSettings,
    HostSettings,
    JoinSettings,
    Settings,
    choices_of,
    flag,
)
from baton.settings._scheduler_config import SchedulerConfig
from baton.settings._scheduling import NodeSettings, SchedulingSettings
from baton.settings._speculation import Speculation
from baton.settings._values import (
    GPU_BUDGET,
    MOST_ADAPTERS,
    REPEATABLE,
    SECRETS,
    Address,
    DispatchMethod,
    KvTransport,
    LocalPrefill,
    Port,
    Strict,
    lora_problem,
)

__all__ = [
    "GPU_BUDGET",
    "MOST_ADAPTERS",
    "REPEATABLE",
    "SECRETS",
    "Address",
    "CredentialSettings",
    "DispatchMethod",
    "HeadSettings",
    "HostSettings",
    "JoinSettings",
    "KvTransport",
    "LocalPrefill",
    "NodeSettings",
    "Port",
    "SchedulerConfig",
    "SchedulingSettings",
    "Settings",
    "Speculation",
    "Strict",
    "choices_of",
    "flag",
    "lora_problem",
]
