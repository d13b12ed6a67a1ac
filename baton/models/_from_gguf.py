"""Describes a GGUF model as an ordinary checkpoint's folder would."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from baton.core import StartupError
from baton.models._sizes import stored_sizes
from baton.models._spec import ModelSpec
from baton.models._stored import plain_dtype
from baton.models.gguf import Gguf, check_tensors, config_of, generation_config_of, tensors_of


def gguf_configs(model: Gguf) -> dict[str, str]:
    """Each file's text, by its name. They need only the headers, and tell all that a host without weights must know."""
    with blaming_gguf(model):
        config, generation = config_of(model), generation_config_of(model)
        check_tensors(model, spec := ModelSpec.parse(config, generation))
        tensors = tensors_of(model)
        config["dtype"] = plain_dtype(tensors.values())
        if any(tensor.scheme for tensor in tensors.values()):
            config["quantization_config"] = {"quant_method": "gguf", "sizes": stored_sizes(spec, tensors)}
    return {"config.json": json.dumps(config, indent=2), "generation_config.json": json.dumps(generation, indent=2)}


@contextmanager
def blaming_gguf(model: Gguf) -> Iterator[None]:
    """Any key may hold a value of any kind."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise StartupError(f"The metadata of {model.name} is not valid: {cause}. Download it again.") from error
