"""A GGUF file's vocabulary, as a tokenizer. LLAMA_CPP names llama.cpp's source, which has published vocabularies."""

import json
import os
import unicodedata
from pathlib import Path

import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from baton.models.gguf import Gguf, Part, generation_config_of, tokenizer_files
from tests.gguf_files import tokenizer_keys
from tests.tokenizer import byte_tokenizer


def tokenizer(metadata):
    text = tokenizer_files(Gguf("model", metadata, {}))["tokenizer.json"]
    assert LLTokenizer(text, slices=[]).vocab_size  # Or it would be served without grammars.
    return Tokenizer.from_str(text)


def own(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(words, merges, **keys):
    tokens = tokenizer_keys()["tokenizer.ggml.tokens"] + words
    kinds = [3] * 3 + [1] * (len(tokens) - 3)
    return tokenizer(tokenizer_keys() | own(tokens=tokens, token_type=kinds, merges=merges, **keys))


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no source of llama.cpp")
@pytest.mark.parametrize(
    "name", ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]
)
def test_a_published_vocabulary_gives_the_tokens_of_its_original_tokenizer(name):
    path = Path(os.environ["LLAMA_CPP"], "models", f"ggml-vocab-{name}.gguf")
    made = tokenizer(Gguf.read([Part.local(path)]).metadata)
    mark = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(mark).split(mark)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert made.decode_batch(expected, skip_special_tokens=False) == texts
    for text, tokens in zip(texts, expected, strict=True):
        if unicodedata.is_normalized("NFC", text):  # Qwen's own tokenizer composes accents, and llama.cpp does not.
            assert made.encode(text, add_special_tokens=False).ids == tokens


def test_a_byte_level_vocabulary_gives_the_tokens_of_the_tokenizer_that_it_was_made_from():
    text = "<s>THEN é\n\n 日本 12</s>"
    made = tokenizer(tokenizer_keys())
    assert made.encode(text).ids == byte_tokenizer().encode(text).ids
    assert made.decode(made.encode(text).ids) == text[3:-4]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-2", ["1212", "Ġ", "aB", "Ġ", "x", "y"]),
        ("default", ["1212", "Ġ", "aB", "Ġ", "x", "y"]),
        ("smollm", [*"1212", "Ġ", "aB", "Ġ", "x", "y"]),
        ("qwen2", [*"1212", "Ġ", "aB", "Ġ", "x", "y"]),
        ("dbrx", ["12", "1", "2", "Ġ", "aB", "Ġ", "x", "y"]),
        ("llama-bpe", ["<s>", "12", "1", "2", "Ġ", "aB", "Ġxy"]),
        ("tekken", ["<s>", *"1212", "Ġ", "a", "B", "Ġxy"]),
        ("gpt-4o", ["12", "1", "2", "Ġ", "a", "B", "Ġxy"]),
    ],
)
def test_the_named_splitting_decides_about_digits_case_whole_words_and_the_first_token(name, expected):
    made = byte_level(["12", "1212", "aB", "Ġxy"], ["1 2", "12 12", "a B"], pre=name)
    assert made.encode("1212 aB xy").tokens == expected


def test_the_file_decides_about_the_first_and_last_token_and_its_padding_is_no_token():
    made = byte_level(["[PAD260]"], ["E N"], pre="llama-bpe", add_bos_token=False, add_eos_token=True)
    assert (made.encode("a").tokens, made.get_vocab_size()) == (["a", "</s>"], 260)


@pytest.mark.parametrize(("prefix", "start"), [(True, ["▁"]), (False, [])])
def test_sentencepiece_joins_by_score_keeps_added_tokens_whole_and_falls_back_to_bytes(prefix, start):
    pieces = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    pieces |= dict.fromkeys(["▁", "a", "b", "c", "ab", "bc"], 1) | {"  ": 4}
    scores = [{"ab": -2.0, "bc": -1.0}.get(text, 0.0) for text in pieces]
    keys = own(model="llama", tokens=list(pieces), token_type=list(pieces.values()), scores=scores, bos_token_id=1)
    made = tokenizer(keys | own(add_space_prefix=prefix))
    encoded = made.encode("abc é")
    assert encoded.tokens == ["<s>", *start, "a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert made.decode(encoded.ids) == "abc é"
    assert made.encode("c  ").tokens[-2:] == ["c", "  "]
    assert made.encode("a</s>b").tokens == ["<s>", *start, "a", "</s>", *start, "b"]
    made = tokenizer(keys | own(**{"metaspace.prepend_scheme": "first" if prefix else "never"}))
    assert made.encode("a</s>b c").tokens == ["<s>", *start, "a", "</s>", "b", "▁", "c"]
    assert made.decode(made.encode("a b").ids) == "a b"


def test_named_templates_are_kept():
    model = Gguf("model", tokenizer_keys() | {"tokenizer.chat_template.tool_use": "Tools"}, {})
    templates = json.loads(tokenizer_files(model)["tokenizer_config.json"])["chat_template"]
    assert [each["name"] for each in templates] == ["default", "tool_use"]


@pytest.mark.parametrize(("architecture", "ends"), [("phi3", [0, 1]), ("gpt-oss", [0, 2])])
def test_end_tokens_are_known_by_name_but_the_end_of_a_thought_is_none(architecture, ends):
    keys = own(tokens=["eos", "<|end|>", "<|call|>"], eos_token_id=0) | {"general.architecture": architecture}
    assert generation_config_of(Gguf("model", keys, {}))["eos_token_id"] == ends
