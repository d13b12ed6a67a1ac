"""How close a real cluster stays to transformers."""

import torch
from tokenizers import Tokenizer

from tests.checkpoints import reference_logits, reference_model
from tests.engine.test_real_model import TEXT
from tests.up import Up

BOUNDS = {"float32": (1, 1e-4), "bfloat16": (0.97, 0.04)}  # The least share of same top tokens, and the most error.


async def assert_close_to_transformers(model, reference, dtype, tokenizer_folder, **options):
    """The prefill node scores a text, and the decode node continues it after the hand-off. Run with -s for figures.

    `tokenizer_folder` is called once the cluster has run.
    """
    flags = f"--dtype {dtype} --local-prefill never --max-model-len 1024 --num-blocks 128"
    with Up(model, *flags.split(), **options) as up:
        (scored,) = (await up.complete(TEXT, 1, logprobs=1, echo=True))["choices"]
        (made,) = (await up.complete(TEXT, 64, logprobs=1, ignore_eos=True))["choices"]
        kernel = (await up.node_where("decode", lambda node: node["kv_bytes_received"]))["kernel"]
    tokens, scores = made["prompt_token_ids"], scored["logprobs"]
    sequence, tokenizer = tokens + made["token_ids"], Tokenizer.from_file(str(tokenizer_folder() / "tokenizer.json"))
    expected = reference_logits(reference_model(reference, keep=False), sequence)[:-1].log_softmax(1)
    best, tops = expected.argmax(1).tolist(), [max(top, key=top.get) for top in scores["top_logprobs"][1 : len(tokens)]]
    same = [top == tokenizer.decode([token], False) for top, token in zip(tops, best, strict=False)]
    same += [ours == theirs for ours, theirs in zip(made["token_ids"], best[len(tops) :], strict=True)]
    actual = torch.tensor(scores["token_logprobs"][1 : len(tokens)] + made["logprobs"]["token_logprobs"])
    agreement, error = sum(same) / len(same), float((actual - expected[range(len(same)), sequence[1:]]).abs().mean())
    print(f"\n{model} in {dtype} on {kernel}, {len(same)} positions: same top token {agreement:.1%}, error {error:.2g}")
    least_agreement, most_error = BOUNDS[dtype]
    assert agreement >= least_agreement
    assert error <= most_error
