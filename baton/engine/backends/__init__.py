"""The operations that a model is written in. `reference`, `cpu` and `cuda` each implement them."""

from baton.engine.backends._operations import (
    Angles,
    Attention,
    AttentionLayer,
    Backend,
    Experts,
    HeadNorms,
    Linear,
    LoraBank,
    Matrix,
    Recurrence,
    RecurrentLayer,
    Replaying,
    Stack,
    Table,
)

__all__ = [
    "Angles",
    "Attention",
    "AttentionLayer",
    "Backend",
    "Experts",
    "HeadNorms",
    "Linear",
    "LoraBank",
    "Matrix",
    "Recurrence",
    "RecurrentLayer",
    "Replaying",
    "Stack",
    "Table",
]
