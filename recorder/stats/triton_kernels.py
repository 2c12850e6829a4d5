# mypy: ignore-errors
"""The Triton form of in_torch.py. Its functions are compiled for the GPU, and Python's types do not describe them."""

import triton
import triton.language as tl

from recorder.stats import patterns, rows

# Triton code can read only the globals that are constexpr.
BLOCK, PAIR, WINDOWS = map(tl.constexpr, (patterns.BLOCK, patterns.PAIR_DISTANCE, patterns.WINDOWS))
MIX_FIRST, MIX_SECOND = map(tl.constexpr, (patterns.MIX_FIRST, patterns.MIX_SECOND))
NAN, POS_INF, NEG_INF, ZERO = map(tl.constexpr, (rows.NAN, rows.POS_INF, rows.NEG_INF, rows.ZERO))
FINGERPRINT, NUMEL, FINITE, ITEMSIZE = map(tl.constexpr, (rows.FINGERPRINT, rows.NUMEL, rows.FINITE, rows.ITEMSIZE))
MIN, MAX, SCALE, SUM, SQUARES = map(tl.constexpr, (rows.MIN, rows.MAX, rows.SCALE, rows.SUM, rows.SQUARES))
PROJECTION, SAMPLE, WIDTH = map(tl.constexpr, (rows.PROJECTION, rows.SAMPLE, rows.WIDTH))
INF = tl.constexpr(float("inf"))

# Triton would otherwise compile the kernel again whenever one of these is 1 or a multiple of 16.
_ANY_NUMBER = ["sample0", "sample1", "sample2", "size1", "size2", "size3", "stride0", "stride1", "stride2", "stride3"]


@triton.jit
def _fold(words):
    return words ^ (words.to(tl.uint64, bitcast=True) >> 32).to(tl.int64, bitcast=True)


@triton.jit
def _offset(position, size1, size2, size3, stride0, stride1, stride2, stride3, STRIDED: tl.constexpr):
    if STRIDED:
        line = position // size3
        plane = line // size2
        offset = (position % size3).to(tl.int64) * stride3 + (line % size2).to(tl.int64) * stride2
        offset += (plane % size1).to(tl.int64) * stride1 + (plane // size1).to(tl.int64) * stride0
    else:
        offset = position
    return offset


@triton.jit
def _value(words, ELEMENT: tl.constexpr):
    if ELEMENT.is_bf16():
        value = (words.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif ELEMENT.is_fp16():
        value = words.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = words.to(ELEMENT, bitcast=True)
    return value.to(tl.float64)


@triton.jit
def _hashed_bits(words, ELEMENT: tl.constexpr):
    if ELEMENT.primitive_bitwidth == 64:
        bits = _fold(words)
    else:
        bits = words.to(tl.int64) & ((1 << ELEMENT.primitive_bitwidth) - 1)
    return bits


@triton.jit
def _signed(x, signs, block_hash, place, K: tl.constexpr):
    choice = (block_hash >> (32 + 8 * K)).to(tl.int32)
    sign = tl.load(signs + ((choice & (WINDOWS - 1)) * 4 + K) * PAIR + place // (2 * PAIR) * PAIR + place % PAIR)
    flipped = (((choice >> 7) ^ (K & (place // PAIR))) & 1) == 1
    return tl.where((sign < 0) != flipped, -x, x)


@triton.jit
def _store_real(address, number):
    tl.store(address, number.to(tl.int64, bitcast=True))


@triton.jit(do_not_specialize=_ANY_NUMBER)
def read_part(
    data, parts, keys, signs, scale_address, numel, sample0, sample1, sample2,
    size1, size2, size3, stride0, stride1, stride2, stride3,
    ELEMENT: tl.constexpr, STRIDED: tl.constexpr, POSITION: tl.constexpr,
):  # fmt: skip
    """Each of n programs reads every n-th block, and writes a row of totals."""
    place = tl.arange(0, BLOCK)
    key = tl.load(keys + place)
    scale = tl.full([], 1.0, tl.float64)
    if ELEMENT.is_fp64():
        scale = tl.load(scale_address)
    count, real = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float64)
    nan, pos_inf, neg_inf, zero, finites, fingerprint = count, count, count, count, count, count.to(tl.int64)
    low, high, total, squares, first, second, third, fourth = real + INF, real - INF, real, real, real, real, real, real

    block = tl.program_id(0).to(POSITION)
    while block * BLOCK < numel:
        position = block * BLOCK + place
        inside = position < numel
        offset = _offset(position, size1, size2, size3, stride0, stride1, stride2, stride3, STRIDED)
        words = tl.load(data + offset, mask=inside, other=0)
        block_hash = _fold(_fold((block.to(tl.int64) + 1) * MIX_FIRST) * MIX_SECOND)
        fingerprint += _hashed_bits(words, ELEMENT) * key * (block_hash | 1)
        x = _value(words, ELEMENT)
        finite = inside & (tl.abs(x) < INF)
        nan += 1 - (x == x).to(tl.int32)
        pos_inf += (x == INF).to(tl.int32)
        neg_inf += (x == -INF).to(tl.int32)
        zero += (inside & (x == 0)).to(tl.int32)
        finites += finite.to(tl.int32)
        low = tl.where(finite & (x < low), x, low)
        high = tl.where(finite & (x > high), x, high)
        x = tl.where(finite, x, real) * scale
        total += x
        squares += x * x
        first += _signed(x, signs, block_hash, place, 0)
        second += _signed(x, signs, block_hash, place, 1)
        third += _signed(x, signs, block_hash, place, 2)
        fourth += _signed(x, signs, block_hash, place, 3)
        block += tl.num_programs(0)

    row = parts + tl.program_id(0) * WIDTH
    tl.store(row + NAN, tl.sum(nan.to(tl.int64), 0))
    tl.store(row + POS_INF, tl.sum(pos_inf.to(tl.int64), 0))
    tl.store(row + NEG_INF, tl.sum(neg_inf.to(tl.int64), 0))
    tl.store(row + ZERO, tl.sum(zero.to(tl.int64), 0))
    tl.store(row + FINITE, tl.sum(finites.to(tl.int64), 0))
    tl.store(row + FINGERPRINT, tl.sum(fingerprint, 0))
    tl.store(row + NUMEL, numel)
    tl.store(row + ITEMSIZE, ELEMENT.primitive_bitwidth // 8)
    _store_real(row + MIN, tl.min(low, 0))
    _store_real(row + MAX, tl.max(high, 0))
    _store_real(row + SCALE, scale)
    _store_real(row + SUM, tl.sum(total, 0))
    _store_real(row + SQUARES, tl.sum(squares, 0))
    _store_real(row + PROJECTION, tl.sum(first, 0))
    _store_real(row + PROJECTION + 1, tl.sum(second, 0))
    _store_real(row + PROJECTION + 2, tl.sum(third, 0))
    _store_real(row + PROJECTION + 3, tl.sum(fourth, 0))
    for index in tl.static_range(3):
        sample = sample0 if index == 0 else sample1 if index == 1 else sample2
        at = _offset(sample.to(POSITION), size1, size2, size3, stride0, stride1, stride2, stride3, STRIDED)
        _store_real(row + SAMPLE + index, _value(tl.load(data + at), ELEMENT))


@triton.jit(do_not_specialize=["count"])
def join_parts(parts, row, count, MOST: tl.constexpr):
    """Add up the programs' rows in a fixed order. Atomic additions would round differently on every run."""
    part = tl.arange(0, MOST)
    for column in tl.static_range(WIDTH):
        words = tl.load(parts + part * WIDTH + column, mask=part < count, other=0)
        reals = words.to(tl.float64, bitcast=True)
        if column <= FINGERPRINT or column == FINITE:
            tl.store(row + column, tl.sum(words, 0))
        elif column == MIN:
            _store_real(row + column, tl.min(tl.where(part < count, reals, INF), 0))
        elif column == MAX:
            _store_real(row + column, tl.max(tl.where(part < count, reals, -INF), 0))
        elif column >= SUM and column < SAMPLE:
            _store_real(row + column, tl.sum(reals, 0))
        else:
            tl.store(row + column, tl.load(parts + column))
