"""Writes a GGUF file's vocabulary and chat template as transformers' files.

transformers' own converter imports torch, and splits text as GPT-2 does, in silence, where it knows no better.
"""

import json
import re
from typing import Any, NamedTuple

from baton.core import StartupError
from baton.models.gguf._file import Gguf

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_PADDING = re.compile(r"\[PAD\d+\]")  # What fills the vocabulary up to the embedding's size.
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_UNSUPPORTED = (
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
)
_ADVICE = "Name the original model with --tokenizer."


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A file has only its name."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges make of it.
    adds_bos: bool = False  # Unless the file says.
    composes: bool = False  # Text is first put in Unicode's form NFC.


# The patterns are those of each model's published tokenizer.
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}",)


def _by_case(digits: int, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


_NAMED = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3": _Splitting(_by_letters(3), takes_whole_words=True, adds_bos=True),
    "smaug-bpe": _Splitting(_by_letters(3), takes_whole_words=True),
    "dbrx": _Splitting(_by_letters(3)),
    "qwen2 deepseek-r1-qwen": _Splitting(_by_letters(1), composes=True),
    "qwen35": _Splitting(_by_letters(1, r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": _Splitting(_by_case(1), takes_whole_words=True, adds_bos=True),
    "gpt-4o": _Splitting(_by_case(3, f"{_ENDINGS}?"), takes_whole_words=True),
}
_SPLITTINGS = {name: splitting for names, splitting in _NAMED.items() for name in names.split()}


def tokenizer_files(model: Gguf) -> dict[str, str]:
    """Each file's text, by its name."""
    from tokenizers import AddedToken, processors  # Late, since most starts do not need it.

    own, tokens = _keys(model), _tokens(model)
    if key := next(filter(own.get, _UNSUPPORTED), None):
        raise StartupError(f"{model.name} sets tokenizer.ggml.{key}, which is not supported. {_ADVICE}")
    vocabulary = {text: token for token, (text, _) in reversed(list(enumerate(tokens)))}
    ids = {kind: own.get(f"{key}_token_id") for kind, key in {"bos": "bos", "eos": "eos", "unk": "unknown"}.items()}
    named = {kind: tokens[token][0] for kind, token in ids.items() if token is not None and token < len(tokens)}
    if own.get("model") == "gpt2":
        splitting = _splitting(model)
        tokenizer, adds_bos = _byte_level(own, vocabulary, splitting), splitting.adds_bos
    elif own.get("model") in ("llama", "gemma4"):
        tokenizer, adds_bos = _sentencepiece(own, vocabulary, tokens, named.get("unk")), True
    else:
        raise StartupError(f"The tokenizer {own.get('model')!r:.60} of {model.name} is not supported. {_ADVICE}")
    # Phi-3's markers swallow the blanks after them, which no key says.
    strips = model.architecture == "phi3" and own["model"] == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, kind in tokens
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and text
        ]
    )
    before = [named["bos"]] if own.get("add_bos_token", adds_bos) and "bos" in named else []
    after = [named["eos"]] if own.get("add_eos_token") and "eos" in named else []
    if before or after:
        pieces = [{"id": text, "ids": [vocabulary[text]], "tokens": [text]} for text in {*before, *after}]
        single = [*before, "$A", *after]
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=pieces)
    config = {f"{kind}_token": text for kind, text in named.items()} | {"chat_template": _templates(model)}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}


def ordinary_tokens(model: Gguf) -> dict[int, str]:
    return {token: text for token, (text, kind) in enumerate(_tokens(model)) if kind == _NORMAL}


def splitting_is_guessed(model: Gguf) -> bool:
    own = _keys(model)
    return own.get("model") == "gpt2" and own.get("pre", "default") == "default"


def _keys(model: Gguf) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)}


def _tokens(model: Gguf) -> list[tuple[str, int]]:
    own = _keys(model)
    texts = own.get("tokens", [])
    tokens = list(zip(texts, own.get("token_type") or [_NORMAL] * len(texts), strict=True))
    while tokens and _PADDING.fullmatch(tokens[-1][0]):
        tokens.pop()
    return tokens


def _templates(model: Gguf) -> object:
    prefix, usual = "tokenizer.chat_template.", model.metadata.get("tokenizer.chat_template")
    named = {key.removeprefix(prefix): text for key, text in model.metadata.items() if key.startswith(prefix)}
    if not (usual and named):
        return usual
    return [{"name": name, "template": text} for name, text in ({"default": usual} | named).items()]


def _splitting(model: Gguf) -> _Splitting:
    own = _keys(model)
    if splitting_is_guessed(model):
        has_numbers = any(len(text) > 1 and text.isascii() and text.isdigit() for text in own["tokens"])
        return _SPLITTINGS["gpt-2" if has_numbers else "smollm"]
    if own["pre"] not in _SPLITTINGS:
        raise StartupError(f"The tokenizer.ggml.pre {own['pre']!r:.60} of {model.name} is not supported. {_ADVICE}")
    return _SPLITTINGS[own["pre"]]


def _byte_level(own: dict[str, Any], vocabulary: dict[str, int], splitting: _Splitting) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.takes_whole_words))
    if own.get("normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    own: dict[str, Any], vocabulary: dict[str, int], tokens: list[tuple[str, int]], unknown: str | None
) -> Any:
    """It joins the two neighbours that make the best token. So any two that make a token are a merge of that rank."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    if own["model"] == "gemma4":
        merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    else:
        ranked = sorted((-own["scores"][at], at, text) for at, (text, kind) in enumerate(tokens) if kind == _NORMAL)
        halves = ((text[:at], text[at:]) for *_, text in ranked for at in range(1, len(text)))
        merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    scheme = own.get("metaspace.prepend_scheme")
    has_prefix = scheme != "never" if scheme else own.get("add_space_prefix", own["model"] == "llama")
    if scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    else:
        prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*reading, *[decoders.Strip(" ", left=1)] * has_prefix])
    return tokenizer
