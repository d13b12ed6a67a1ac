"""The flags that say what a simulated cluster stands for, which `baton simulate` and `baton plan` share."""

from dataclasses import replace

import click

from baton.cli._options import CommandT
from baton.cli._workload_flags import FILE, Flags
from baton.core import KVDtype, StartupError
from baton.launch.specs import find_spec
from baton.planner import GPUS, GRPC_GB_PER_S, Testbed, find_gpu
from baton.settings import flag
from baton.simulator import Profile, load_profile

_LINK_RATES = 0.001, 10_000  # In GB/s.
_USUAL_GPU = "H100"


def testbed_options(command: CommandT) -> CommandT:
    for option in (
        click.option("--link-rate", type=float, metavar="GB_PER_S", help="Each rank's KV link. Default: a profile's."),
        click.option("--profile", type=FILE, help="Costs and pools that `baton calibrate` measured."),
        click.option("--gpu", help=f"Calculate costs and pools for one of {', '.join(gpu.name for gpu in GPUS)}."),
    ):
        command = option(command)
    return command


def choose_testbed(flags: Flags, model: str | None) -> Testbed:
    path, link_rate = flags["profile"], flags["link_rate"]
    kv_dtype: KVDtype = flags["kv_cache_dtype"] or "auto"
    for name in "kv_cache_dtype", "quantization":
        if flags[name] not in (None, "auto") and not (flags["gpu"] or model):
            fix = "Calibrate a cluster that has it, and drop it here" if path else "Give --gpu or --model"
            raise StartupError(f"{flag(name)} {flags[name]} changes only costs and pools that are calculated. {fix}.")
    if path and (flags["gpu"] or model):
        raise StartupError(
            f"--profile has its own costs, and {'--gpu' if flags['gpu'] else '--model'} calculates others. Drop one."
        )
    if path:
        testbed = Testbed(load_profile(path), is_measured=True)
    elif flags["gpu"] or model:
        gpu = find_gpu(flags["gpu"] or _USUAL_GPU)
        testbed = Testbed.calculate(gpu, model, find_spec(model) if model else None, kv_dtype, flags["quantization"])
    else:
        testbed = Testbed(Profile())
    if link_rate is None:
        return testbed
    least, most = _LINK_RATES
    if not least <= link_rate <= most:
        raise StartupError(f"--link-rate is {link_rate:g}, and must be from {least:g} to {most:g} gigabytes a second.")
    if not testbed.profile.kv_token_bytes:
        raise StartupError(
            f"--link-rate needs the size of a token's KV, and {path} does not give it. "
            'Run `baton calibrate` on a cluster with a prefill node, or set "kv_token_bytes" in the file.'
        )
    return replace(testbed, profile=testbed.profile.with_link(link_rate))


def describe_testbed(flags: Flags, testbed: Testbed, *, is_split: bool) -> str:
    if not is_split or flags["link_rate"] or testbed.is_measured or not (rate := testbed.link_gb_per_s):
        return str(testbed)
    return (
        f"{testbed}\nThe KV link is assumed to carry {rate:.3g} GB/s, which is {rate / GRPC_GB_PER_S:.0f} times as "
        f"fast as gRPC's {GRPC_GB_PER_S} GB/s. Give your own with --link-rate or --profile."
    )
