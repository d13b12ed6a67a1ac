"""What a host says of its machine and its plan as it starts."""

import logging

from baton.launch._address import is_loopback
from baton.launch._fingerprint import precision
from baton.launch.planning import Machine, ShapedPlan, short_pool_warnings
from baton.settings import Settings

_log = logging.getLogger(__name__)


def inspect_machine(settings: Settings) -> Machine:
    """This comes before the model's download, which the user may want to stop."""
    machine = Machine.inspect()
    if machine.gpu_problem and settings.device == "auto" and (settings.prefill or settings.decode):
        _log.warning("The model will run on the CPU. %s Or give --device cpu to accept that.", machine.gpu_problem)
    return machine


def announce(shaped: ShapedPlan, address: str) -> None:
    settings, plan, note = shaped
    roles = plan.roles
    dtype = precision(plan.dtype, settings)
    _log.info("Starting %s in %s%s", settings.model, dtype, f", on the {plan.kernel} kernel" * bool(roles))
    for role, place in plan.first:
        node = f"a {role} node" + f" of {len(place.ranks)} ranks" * (len(place.ranks) > 1)
        devices = " ".join(dict.fromkeys(rank.device for rank in place.ranks))
        threads = sum(rank.threads for rank in place.ranks)
        _log.info("  %s: %s, threads: %d, KV tokens: %d", node, devices, threads, place.config.capacity)
    if speculation := settings.speculation:
        count = speculation.num_speculative_tokens
        _log.info("Decode nodes draft up to %d tokens, with %s", count, speculation.model or "n-grams")
    _log.info("The KV transport is %s", plan.kv_transport)
    if note:
        _log.info("%s", note)
    for warning in short_pool_warnings(settings, plan):
        _log.warning("%s", warning)
    if plan.kv_transport == "nixl" and not is_loopback(address):
        _log.warning(
            "NIXL has no authentication and no encryption: whoever reaches the nodes' hosts can read and change KV "
            "in transit. Use it only on a network that you trust, or else use --kv-transport grpc."
        )
    if roles and plan.kernel == "torch":
        _log.warning("The nodes run on plain torch, which is several times slower than a compiled kernel.")
