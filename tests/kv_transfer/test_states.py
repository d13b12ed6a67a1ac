"""What a landing accepts of a recurrent state."""

from dataclasses import replace

import msgspec
import pytest

from baton.core import AttemptId
from decode_node import ExpectKV
from kv_transfer import StateSource, TransferRefused
from tests.marked_engine import MarkedEngine
from tests.marked_states import STATE, MarkedStates

SHAPE, ATTEMPT = replace(MarkedEngine.shape, state=STATE), AttemptId("controller", 1)
EXPECTED = ExpectKV(ATTEMPT, "d", [0], range(9, 9), [], state_slot=0)
SOURCE = StateSource(MarkedStates(1), 0, 9, ATTEMPT, "d")


@pytest.mark.parametrize("most_bytes", [8, 24, 64, 130, 1000])
def test_a_landing_is_complete_only_with_the_last_frame_of_its_state(most_bytes):
    landing = EXPECTED.landing(SHAPE)
    for piece in SOURCE.pieces(range(STATE.heads), most_bytes):
        assert not landing.complete
        size = SOURCE.nbytes(piece)
        assert size <= most_bytes
        landing.accept(frame := SOURCE.read(piece, memoryview(bytearray(size))))
        landing.written()
    assert landing.complete
    with pytest.raises(TransferRefused, match="not awaited"):
        landing.accept(frame)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tokens": (0, 8)}, "the grant ends at 9"),
        ({"layers": (0, 2)}, "shape is wrong"),
        ({"layers": (1, 4)}, "not awaited"),
        ({"heads": (8, 16)}, "not awaited"),
        ({"incarnation": "e"}, "another attempt"),
    ],
)
def test_a_state_of_other_tokens_or_another_shape_is_refused(change, reason):
    (frame,) = SOURCE.frames()
    with pytest.raises(TransferRefused, match=reason):
        EXPECTED.landing(SHAPE).accept(frame._replace(header=msgspec.structs.replace(frame.header, **change)))


def test_a_round_of_a_move_before_the_last_takes_no_state():
    with pytest.raises(TransferRefused, match="the grant does not cover"):
        EXPECTED._replace(state_slot=None).landing(SHAPE).accept(next(SOURCE.frames()))
