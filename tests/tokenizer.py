"""A byte-level tokenizer for tiny models. Ids 0 to 2 are special, a byte is its value + 3, and EN is last."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EOS, EN, VOCAB_SIZE = 2, 259, 260

_TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'reject me' %}{{ raise_exception('not that') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)


def ids(text):
    return [byte + 3 for byte in text.encode()]


def save_tokenizer(folder):
    # A byte-level vocabulary writes the printable bytes as themselves, and the others as the characters from 256 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(character for character in alphabet if ord(character) >= 256)
    symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocabulary = {symbol: index for index, symbol in enumerate(["<pad>", "<s>", "</s>", *symbols, "EN"])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[("E", "N")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **specials).save_pretrained(folder)
    return folder
