"""Reads `quantization_config`, and refuses a method that Baton cannot decode before any weights are fetched."""

from typing import NamedTuple, NoReturn

from baton.core import StartupError
from baton.models._config import Config
from baton.models.quantisation._forms import PLAIN, Form, Kinds, Size

_INT8, _INT4 = Form("int", 8, 32), Form("int", 4, 32, has_offsets=True)
# What --quantization makes of an ordinary checkpoint. The tables lose the most in 4 bits.
ROUNDINGS: dict[str, Kinds[Form | None]] = {"int8": Kinds(_INT8, _INT8, _INT8), "int4": Kinds(_INT8, _INT4, _INT4)}

_COMPRESSED_FORMATS = ("pack", "int", "float", "naive", "mxfp4-pack", "mxfp8")


class Quantisation(NamedTuple):
    method: str
    forms: Kinds[Form | None]  # What to expect. The stored tensors decide.
    blocks: frozenset[int] = frozenset()  # The sizes of groups and blocks that the config names.
    stored_sizes: Kinds[Size] | None = None  # Once the files have been looked at, or a rank's part has been cut.
    act_order: bool = False  # A group's inputs are not neighbours.

    @property
    def sizes(self) -> Kinds[Size]:
        return self.stored_sizes or Kinds(*(form.size if form else PLAIN for form in self.forms))


def read_quantisation(config: Config) -> Quantisation | None:
    # Until late 2024, compressed-tensors wrote the second.
    if not (section := config.section("quantization_config") or config.section("compression_config")):
        return None
    method = str(section.get("quant_method", "unnamed")).lower()
    if method not in _READERS:
        _refuse(f"The quantisation {method}")
    return _READERS[method](section)


def requested(own: Quantisation | None, flag: str | None) -> Quantisation | None:
    """What --quantization leaves of a checkpoint's own. As in vLLM, it may also just name that."""
    if not flag or (own and flag.removesuffix("_marlin") == own.method.removesuffix("_v2")):
        return own
    if flag in ROUNDINGS and not own:
        return Quantisation(flag, ROUNDINGS[flag])
    if own:
        raise StartupError(f"--quantization {flag} contradicts the checkpoint, which is in {own.method}. Drop it.")
    raise StartupError(f"--quantization {flag} needs a checkpoint in that format. Use int8 or int4 for this one.")


def _refuse(what: str) -> NoReturn:
    raise StartupError(
        f"{what} is not supported. Use a release of the model in AWQ, GPTQ, compressed-tensors, FP8, MXFP4 or GGUF, "
        "or its unquantised one with --quantization int8 or int4."
    )


def _of_layers(method: str, form: Form, *blocks: int, act_order: bool = False) -> Quantisation:
    return Quantisation(method, Kinds(None, form, form), frozenset((form.group, *blocks)) - {0}, act_order=act_order)


def _group(section: Config, default: int = 128) -> int:
    return 0 if section.get("group_size", default) in (None, 0, -1) else section.size("group_size", default)


def _awq(section: Config) -> Quantisation:
    for key in "version", "format", "checkpoint_format":
        if (version := str(section.get(key) or "gemm").lower()) != "gemm":
            _refuse(f"AWQ's {key} {version}")
    if (bits := section.size("bits", 4)) != 4:
        _refuse(f"AWQ in {bits} bits")
    if section.get("backend") == "llm-awq":
        _refuse("AWQ's backend llm-awq")
    return _of_layers("awq", Form("int", 4, _group(section), has_offsets=True))


def _gptq(section: Config) -> Quantisation:
    version = str(section.get("checkpoint_format") or section.get("format") or "gptq").lower()
    if version not in ("gptq", "gptq_v2") or section.flag("is_marlin_format"):
        _refuse(f"GPTQ's checkpoint_format {'marlin' if version == 'gptq' else version}")
    if (bits := section.size("bits")) not in (4, 8):
        _refuse(f"GPTQ in {bits} bits")
    for key in "rotation", "adapter":
        if section.flag(key):
            _refuse(f"GPTQ's {key}")
    overrides = section.section("dynamic")
    groups = (_group(overrides.section(key), 0) for key in overrides)
    act_order = section.flag("desc_act") and not section.flag("static_groups")
    return _of_layers(version, Form("int", bits, _group(section), has_offsets=True), *groups, act_order=act_order)


def _fp8(section: Config) -> Quantisation:
    if (kind := section.get("fmt") or "e4m3") != "e4m3":
        _refuse(f"FP8 in {kind}")
    rows, group = _block(section, "weight_block_size")
    return _of_layers("fp8", Form("fp8", 8, group), rows)


def _block(section: Config, key: str) -> tuple[int, int]:
    if not section.flag(key):
        return 0, 0
    rows, columns = (Config({key: side}).size(key) for side in section.list(key, 2)[:2])
    return rows, columns


def _compressed_tensors(section: Config) -> Quantisation:
    if section.flag("transform_config"):
        _refuse("compressed-tensors' transform_config")
    if (sparse := section.section("sparsity_config").get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors' sparse format {sparse}")
    groups, forms, blocks, act_order = section.section("config_groups"), [], [], False
    for group in map(groups.section, groups):
        if weights := group.section("weights"):
            name = str(group.get("format") or section.get("format"))
            if name.removesuffix("-quantized") not in _COMPRESSED_FORMATS:
                _refuse(f"compressed-tensors' format {name}")
            forms.append(form := _compressed_form(weights))
            blocks += [form.group, _block(weights, "block_structure")[0]]
            act_order |= weights.get("actorder") in (True, "group", "dynamic")
    if not forms:  # Only its KV cache was calibrated.
        return Quantisation("compressed-tensors", Kinds(None, None, None))
    return _of_layers("compressed-tensors", max(forms, key=lambda form: form.bits), *blocks, act_order=act_order)


def _compressed_form(weights: Config) -> Form:
    kind, bits = weights.get("type", "int"), weights.size("num_bits", 8)
    if bits not in (4, 8) or kind not in ("int", "float"):
        _refuse(f"compressed-tensors' {kind} in {bits} bits")
    group = _block(weights, "block_structure")[1] or _group(weights, 0)
    levels = "int" if kind == "int" else "fp8" if bits == 8 else "fp4"
    return Form(levels, bits, group, has_offsets=weights.get("symmetric") is False)  # type: ignore[arg-type]


def _mxfp4(section: Config) -> Quantisation:
    return Quantisation("mxfp4", Kinds(None, None, Form("fp4", 4, 32)), frozenset([32]))


def _gguf(section: Config) -> Quantisation:
    """Baton writes this section itself, from the file's header. The forms are for random weights of about its size."""
    sizes = Kinds(*(Size(*each) for each in section.list("sizes", 3)))
    bits = (max((each for each in (4, 5, 6, 8) if each <= size.bits + 0.25), default=0) for size in sizes)
    return Quantisation("gguf", Kinds(*(Form("int", each, 32) if each else None for each in bits)), stored_sizes=sizes)


_READERS = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "gguf": _gguf,
}
