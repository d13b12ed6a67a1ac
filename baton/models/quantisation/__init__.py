"""Quantised weights, as far as a config and the files' headers tell of them."""

from baton.models.quantisation._forms import LEAST_GROUP, MOST_GROUP, PLAIN, Form, Kinds, Scheme, Size, fused
from baton.models.quantisation._methods import ROUNDINGS, Quantisation, read_quantisation, requested
from baton.models.quantisation._schemes import assemble, weight_name

__all__ = [
    "LEAST_GROUP",
    "MOST_GROUP",
    "PLAIN",
    "ROUNDINGS",
    "Form",
    "Kinds",
    "Quantisation",
    "Scheme",
    "Size",
    "assemble",
    "fused",
    "read_quantisation",
    "requested",
    "weight_name",
]
