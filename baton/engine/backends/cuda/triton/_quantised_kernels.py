"""Triton kernels that read quantised weights where they lie. `_quantised.py` has the layout and the launches.

A weight is widened in float32 and rounded to the activations' dtype, so inputs lose nothing. FP8 and FP4 are widened by
integer arithmetic, since GPUs before sm_89 have no instruction for them.
"""

import triton
import triton.language as tl


@triton.jit
def load_weights(planes, FORM: tl.constexpr, outputs, wanted, first, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """[COLUMNS, DEPTH] in float32: these outputs' weights from input `first` on. What is not there is 0."""
    codes, highs, scales, offsets = planes
    levels: tl.constexpr = FORM[0]
    bits: tl.constexpr = FORM[1]
    group: tl.constexpr = FORM[2]
    width: tl.constexpr = FORM[3]
    height: tl.constexpr = FORM[4]
    code = _load_plane(codes, outputs, wanted, first, 8 if bits == 8 else 4, width, DEPTH)
    if bits == 5 or bits == 6:
        code |= _load_plane(highs, outputs, wanted, first, bits - 4, width, DEPTH) << 4
    if levels == "int":  # As the low bits of 2^23, since a GPU converts integers slowly.
        level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2.0 ** (bits - 1))
    elif levels == "fp8":  # Its subnormals become those of float32, so one factor suits all.
        level = ((code & 0x80) << 24 | (code & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
    else:
        level = ((code & 8) << 28 | (code & 7) << 22).to(tl.float32, bitcast=True) * 2.0**126

    run: tl.constexpr = group if group < DEPTH else DEPTH
    runs = first + tl.arange(0, DEPTH // run) * run
    at = (runs // group).to(tl.int64)[None, :] * height + outputs[:, None]
    inside = wanted[:, None] & (runs < width)[None, :]
    weights = level.reshape(COLUMNS, DEPTH // run, run) * tl.load(scales + at, inside, 0.0).to(tl.float32)[:, :, None]
    if FORM[5]:
        weights += tl.load(offsets + at, inside, 0.0).to(tl.float32)[:, :, None]
    return weights.reshape(COLUMNS, DEPTH)


@triton.jit
def _load_plane(plane, outputs, wanted, first, BITS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    each: tl.constexpr = 8 // BITS
    places = (tl.multiple_of(first // each, DEPTH // each) + tl.arange(0, DEPTH // each))[None, :]
    at = plane + outputs[:, None] * (WIDTH // each) + places
    codes = tl.load(at, wanted[:, None] & (places < WIDTH // each), 0).to(tl.int32)
    if BITS <= 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    if BITS <= 2:
        codes = tl.interleave(codes & 3, codes >> 2)
    if BITS == 1:
        codes = tl.interleave(codes & 1, codes >> 1)
    return codes


@triton.jit(do_not_specialize=["row_count"])
def multiply(
    out,
    x,
    bias,
    planes,
    row_count,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A tile of `out`, which is [parts, rows, outputs]. A part is the sum over SPAN inputs.

    The weights are the left operand, which tensor cores take from registers, and whose side must be the long one.
    """
    width: tl.constexpr = FORM[3]
    height: tl.constexpr = FORM[4]
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    outputs = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    total = tl.full([COLUMNS, ROWS], 0.0, tl.float32)
    for step in range(SPAN // DEPTH):
        first = tl.program_id(2) * SPAN + step * DEPTH
        inputs = (first + tl.arange(0, DEPTH))[:, None]
        some = tl.load(x + rows * width + inputs, (rows < row_count) & (inputs < width), 0.0)
        weights = load_weights(planes, FORM, outputs, outputs < height, first, COLUMNS, DEPTH)
        total = tl.dot(weights.to(some.dtype), some, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + outputs, outputs < height, 0.0)[:, None]
    at = (tl.program_id(2) * row_count + rows) * height + outputs[:, None]
    tl.store(out + at, total, (rows < row_count) & (outputs < height)[:, None])


@triton.jit(do_not_specialize=["row_count"])
def add_parts(
    out, parts, bias, row_count, PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """In a fixed order, where atomic additions would make a result vary from run to run."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * row_count + rows) * WIDTH + columns, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, columns < WIDTH, 0.0)
    tl.store(out + rows * WIDTH + columns, total, inside)


@triton.jit(do_not_specialize=["start", "count"])
def widen(out, chosen, planes, start, count, FORM: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Write the weights of `count` outputs: those that `chosen` lists, or else those from `start` on."""
    width: tl.constexpr = FORM[3]
    places = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    outputs = start + places if chosen is None else tl.load(chosen + places, places < count, 0).to(tl.int64)
    first = tl.program_id(1) * DEPTH
    weights = load_weights(planes, FORM, outputs, places < count, first, COLUMNS, DEPTH)
    inputs = (first + tl.arange(0, DEPTH))[None, :]
    tl.store(out + places[:, None] * width + inputs, weights, (places < count)[:, None] & (inputs < width))
