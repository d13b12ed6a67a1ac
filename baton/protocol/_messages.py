"""Requests and samples, to and from their protobuf messages."""

import struct
from dataclasses import fields

from baton.core import Grammar, Request, Sample, Sampling
from baton.protocol import node_pb2 as pb
from baton.protocol import transfer_pb2 as transfer_pb

_SAMPLING_SCALARS = [entry.name for entry in fields(Sampling) if not isinstance(entry.default, tuple)]


def write_request(message: pb.Request, request: Request) -> None:
    """Fill a message in place, which spares a copy of the prompt."""
    message.prompt = struct.pack(f"<{len(request.prompt)}I", *request.prompt)
    message.stop_token_ids.extend(request.stop_token_ids)
    message.max_tokens, message.cache_salt = request.max_tokens, request.cache_salt
    message.scores_prompt, message.priority = request.scores_prompt, request.priority
    message.adapter = request.adapter
    for name in _SAMPLING_SCALARS:
        setattr(message.sampling, name, getattr(request.sampling, name))
    message.sampling.logit_bias.update(dict(request.sampling.logit_bias))
    message.sampling.barred_tokens.extend(request.sampling.barred_tokens)
    for tokens in request.sampling.bad_sequences:
        message.sampling.bad_sequences.add(tokens=tokens)
    if request.grammar:
        message.grammar = request.grammar.lark
        message.end_tokens.extend(request.grammar.end_tokens)


def read_request(message: pb.Request) -> Request:
    sampling = Sampling(
        **{name: getattr(message.sampling, name) for name in _SAMPLING_SCALARS},
        logit_bias=tuple(sorted(message.sampling.logit_bias.items())),
        barred_tokens=tuple(message.sampling.barred_tokens),
        bad_sequences=tuple(tuple(each.tokens) for each in message.sampling.bad_sequences),
    )
    grammar = Grammar(message.grammar, tuple(message.end_tokens)) if message.grammar else None
    stops = frozenset(message.stop_token_ids)
    packed = message.prompt
    prompt = list(struct.unpack(f"<{len(packed) // 4}I", packed))
    return Request(
        prompt,
        message.max_tokens,
        sampling,
        stops,
        message.cache_salt,
        grammar,
        message.scores_prompt,
        priority=message.priority,
        adapter=message.adapter,
    )


def write_top(message: pb.Token | transfer_pb.FirstToken, sample: Sample) -> None:
    for token, logprob in sample.top:
        message.top_tokens.append(token)
        message.top_logprobs.append(logprob)


def read_sample(message: pb.Token | transfer_pb.FirstToken) -> Sample:
    return Sample(message.token, message.logprob, tuple(zip(message.top_tokens, message.top_logprobs, strict=True)))
