"""Reads a GGUF file as the checkpoint that it was converted from: its config, its tokenizer and its tensors.

The meanings of keys and tensors are those that llama.cpp gives them.
"""

from baton.models.gguf._config import MARK, config_of, generation_config_of
from baton.models.gguf._file import Gguf, Part, is_gguf_file, link_name, linked_files, part_names
from baton.models.gguf._tensors import as_in_gguf, check_tensors, tensors_of
from baton.models.gguf._tokenizer import ordinary_tokens, splitting_is_guessed, tokenizer_files

__all__ = [
    "MARK",
    "Gguf",
    "Part",
    "as_in_gguf",
    "check_tensors",
    "config_of",
    "generation_config_of",
    "is_gguf_file",
    "link_name",
    "linked_files",
    "ordinary_tokens",
    "part_names",
    "splitting_is_guessed",
    "tensors_of",
    "tokenizer_files",
]
