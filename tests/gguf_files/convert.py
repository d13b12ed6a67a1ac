"""Runs llama.cpp's converter on a tiny checkpoint of each architecture, and records what it adds to their tensors.

    python tests/gguf_files/convert.py LLAMA_CPP FOLDER

It writes FOLDER/NAME.gguf and FOLDER/recorded.json, and needs the sentencepiece package.
"""

import json
import sys
from pathlib import Path

source, folder = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]

import conversion  # noqa: E402
import gguf  # noqa: E402

# gguf-py has a package called tests too.
sys.path[:] = [str(Path(__file__).parents[2]), *(each for each in sys.path if not each.endswith("gguf-py"))]

from tests.gguf_files import ARCHITECTURES, written  # noqa: E402
from tests.tokenizer import save_tokenizer  # noqa: E402

lines = []
for name in ARCHITECTURES:
    checkpoint, path = save_tokenizer(written(folder / name, name)), folder / f"{name}.gguf"
    converter = conversion.get_model_class(json.loads((checkpoint / "config.json").read_text())["architectures"][0])
    converter.no_mtp = True
    model = converter(checkpoint, gguf.LlamaFileType.ALL_F32, path)
    getattr(model, "impl", model).set_vocab = lambda: None  # It knows only published vocabularies.
    model.write()
    file = gguf.GGUFReader(path)
    own = {key: field for key, field in file.fields.items() if not key.startswith(("GGUF.", "general."))}
    fields = {"general.architecture": file.fields["general.architecture"]} | own
    tensors = {tensor.name: tensor.data.tolist() for tensor in file.tensors if tensor.name.startswith("rope")}
    entry = {"metadata": {key: field.contents() for key, field in fields.items()}, "tensors": tensors}
    lines.append(f'"{name}": {json.dumps(entry)}')
(folder / "recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
