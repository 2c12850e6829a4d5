# mypy: ignore-errors
"""The Triton form of in_torch.py, for a table of tensors. It is compiled for the GPU, and Python's types do not fit it.

Everything that differs between tensors is read from the table, so that each kernel is compiled once.
"""

from types import ModuleType

import triton
import triton.language as tl

import recorder.stats.jobs
import recorder.stats.patterns
import recorder.stats.rows


def _numbers_of(module):
    return {name: each for name, each in vars(module).items() if name.isupper() and isinstance(each, int | float)}


def _as_constants(module):
    """Triton code can read only modules, and numbers that are constexpr."""
    constants = ModuleType(module.__name__)
    vars(constants).update({name: tl.constexpr(number) for name, number in _numbers_of(module).items()})
    return constants


_MODULES = recorder.stats.jobs, recorder.stats.patterns, recorder.stats.rows
jobs, patterns, rows = map(_as_constants, _MODULES)
# Triton's cache on disk does not look into modules, so their numbers are given to each kernel as one argument.
VERSION = hash(tuple(number for module in _MODULES for number in _numbers_of(module).values())) % 2**31
INF = tl.constexpr(float("inf"))
QUAD = tl.constexpr(4)  # adjacent elements that a thread loads at once
LANES = tl.constexpr(128)
SMALLEST_PEAK = tl.constexpr(2.0**-50)  # below it, float32 squares underflow


@triton.jit
def _fold(words):
    return words ^ (words >> 32)


@triton.jit
def _hash(block):
    first = tl.full([], patterns.MIX_FIRST, tl.int64).to(tl.uint64, bitcast=True)
    second = tl.full([], patterns.MIX_SECOND, tl.int64).to(tl.uint64, bitcast=True)
    return _fold(_fold((block + 1).to(tl.uint64) * first) * second)


@triton.jit
def _window(signs, block_hash, K: tl.constexpr):
    choice = (block_hash >> (32 + 8 * K)).to(tl.int32)
    start = ((choice & (patterns.WINDOWS - 1)) * 4 + K) * patterns.PAIR_DISTANCE
    return signs + (start + (choice >> 7 & 1) * patterns.SIGN_COUNT)


@triton.jit
def _put(part, count, column, number):
    """The parts' totals are stored column by column."""
    tl.store(part + count.to(tl.int64) * column, number.to(tl.int64))


@triton.jit
def _put_real(part, count, column, number):
    _put(part, count, column, number.to(tl.float64).to(tl.int64, bitcast=True))


@triton.jit
def _put_sums(part, count, scale, total, squares, first, second, third, fourth):
    _put_real(part, count, rows.SCALE, scale)
    _put_real(part, count, rows.SUM, tl.sum(total))
    _put_real(part, count, rows.SQUARES, squares)
    _put_real(part, count, rows.PROJECTION, tl.sum(first))
    _put_real(part, count, rows.PROJECTION + 1, tl.sum(second))
    _put_real(part, count, rows.PROJECTION + 2, tl.sum(third))
    _put_real(part, count, rows.PROJECTION + 3, tl.sum(fourth))


@triton.jit
def _narrow_value(words, KIND: tl.constexpr):
    if KIND == jobs.BFLOAT16:
        value = (words.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif KIND == jobs.FLOAT16:
        value = words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = words.to(tl.uint32).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _quads(data, block, place, sizes, strides, IN_RUNS: tl.constexpr):
    """The addresses of the first half of each 16 elements of a block."""
    if IN_RUNS:
        rest = (block.to(tl.int32) * patterns.BLOCK + place).to(tl.uint32)
        offset = tl.zeros_like(rest)
        for dim in tl.static_range(jobs.RUN_DIMS - 1):
            outer = rest // sizes[dim]
            offset += (rest - outer * sizes[dim]) * strides[dim]
            rest = outer
        # Dividing and multiplying shows Triton that it can load a quad at once.
        offset = ((offset + rest * strides[jobs.RUN_DIMS - 1]) // QUAD).to(tl.int32) * QUAD
    else:
        data += block * patterns.BLOCK
        offset = place
    return data + offset[:, None] + tl.arange(0, QUAD)[None, :]


@triton.jit
def _columns(quads):
    even, odd = tl.split(tl.reshape(quads, [LANES, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _add_products(total, left, right):
    """One instruction for each product, where `tl.sum` would take more."""
    lefts, rights = _columns(left), _columns(right)
    for column in tl.static_range(QUAD):
        total += lefts[column] * rights[column]
    return total


@triton.jit
def _read_quickly(job, start, stop, part, count, keys, signs, KIND: tl.constexpr, IN_RUNS: tl.constexpr):
    """Whole blocks, in float32. Returns whether that was enough, which it is not for extreme or non-finite numbers.

    A thread reads four elements and the four that share their signs, and adds them up before they meet its totals.
    """
    word: tl.constexpr = tl.uint32 if KIND == jobs.FLOAT32 else tl.uint16
    data = tl.multiple_of(tl.load(job + jobs.ADDRESS).to(tl.pointer_type(word)), 16)
    sizes = _narrow(job, jobs.SIZE), _narrow(job, jobs.SIZE + 1), _narrow(job, jobs.SIZE + 2)
    strides = 1, _narrow(job, jobs.STRIDE + 1), _narrow(job, jobs.STRIDE + 2), _narrow(job, jobs.STRIDE + 3)
    lane, quad = tl.arange(0, LANES), tl.arange(0, QUAD)[None, :]
    place = tl.multiple_of(lane // 2 * 2 * patterns.PAIR_DISTANCE + lane % 2 * QUAD, QUAD)
    pair = lane[:, None] * QUAD + quad
    key_a = tl.load(keys + place[:, None] + quad).to(tl.uint32, bitcast=True)
    key_b = tl.load(keys + place[:, None] + quad + patterns.PAIR_DISTANCE).to(tl.uint32, bitcast=True)
    none, fingerprint = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.uint64)
    low, high, zero, total, squares = none + INF, none - INF, none, none, none
    first, second, third, fourth = none, none, none, none

    block, last = start // patterns.BLOCK, stop // patterns.BLOCK - 1
    coming = _quads(data, block, place, sizes, strides, IN_RUNS)
    next_a, next_b = tl.load(coming), tl.load(coming + patterns.PAIR_DISTANCE)
    while block <= last:
        words_a, words_b = next_a, next_b
        coming = _quads(data, tl.minimum(block + 1, last), place, sizes, strides, IN_RUNS)
        next_a, next_b = tl.load(coming), tl.load(coming + patterns.PAIR_DISTANCE)
        block_hash = _hash(block)
        products = words_a.to(tl.uint64) * key_a.to(tl.uint64) + words_b.to(tl.uint64) * key_b.to(tl.uint64)
        fingerprint += tl.sum(products, 1) * (block_hash | 1)
        a, b = _narrow_value(words_a, KIND), _narrow_value(words_b, KIND)
        low = tl.minimum(low, tl.min(tl.minimum(a, b), 1))
        high = tl.maximum(high, tl.max(tl.maximum(a, b), 1))
        zero += tl.sum(tl.where(a == 0, 1.0, 0.0) + tl.where(b == 0, 1.0, 0.0), 1)
        squares = _add_products(_add_products(squares, a, a), b, b)
        sums, differences = a + b, a - b
        total += tl.sum(sums, 1)
        first = _add_products(first, sums, tl.load(_window(signs, block_hash, 0) + pair))
        second = _add_products(second, differences, tl.load(_window(signs, block_hash, 1) + pair))
        third = _add_products(third, sums, tl.load(_window(signs, block_hash, 2) + pair))
        fourth = _add_products(fourth, differences, tl.load(_window(signs, block_hash, 3) + pair))
        block += 1

    lowest, highest, all_squares = tl.min(low), tl.max(high), tl.sum(squares)
    peak = tl.maximum(-lowest, highest)
    is_enough = (all_squares < INF) & ((peak >= SMALLEST_PEAK) | (peak == 0))
    if is_enough:
        for column in tl.static_range(rows.ZERO):
            _put(part, count, column, tl.zeros([], tl.int64))
        _put(part, count, rows.ZERO, tl.sum(zero))
        _put(part, count, rows.FINITE, stop - start)
        _put(part, count, rows.FINGERPRINT, tl.sum(fingerprint))
        _put_real(part, count, rows.MIN, lowest)
        _put_real(part, count, rows.MAX, highest)
        _put_sums(part, count, tl.full([], 1.0, tl.float64), total, all_squares, first, second, third, fourth)
    return is_enough


@triton.jit
def _narrow(job, column):
    return tl.load(job + column).to(tl.uint32)


@triton.jit
def _read_floats(job, start, stop, part, count, keys, signs, IN_RUNS: tl.constexpr):
    kind = tl.load(job + jobs.KIND)
    if kind == jobs.FLOAT32:
        is_done = _read_quickly(job, start, stop, part, count, keys, signs, jobs.FLOAT32, IN_RUNS)
    elif kind == jobs.BFLOAT16:
        is_done = _read_quickly(job, start, stop, part, count, keys, signs, jobs.BFLOAT16, IN_RUNS)
    else:
        is_done = _read_quickly(job, start, stop, part, count, keys, signs, jobs.FLOAT16, IN_RUNS)
    return is_done


@triton.jit
def _words(address, itemsize, offset, inside):
    if itemsize == 1:
        words = tl.load(address.to(tl.pointer_type(tl.uint8)) + offset, inside, 0).to(tl.uint64)
    elif itemsize == 2:
        words = tl.load(address.to(tl.pointer_type(tl.uint16)) + offset, inside, 0).to(tl.uint64)
    elif itemsize == 4:
        words = tl.load(address.to(tl.pointer_type(tl.uint32)) + offset, inside, 0).to(tl.uint64)
    else:
        words = tl.load(address.to(tl.pointer_type(tl.uint64)) + offset, inside, 0)
    return words


@triton.jit
def _value(words, kind, itemsize, byte_values):
    if kind == jobs.FLOAT32:
        value = _narrow_value(words, jobs.FLOAT32).to(tl.float64)
    elif kind == jobs.BFLOAT16:
        value = _narrow_value(words, jobs.BFLOAT16).to(tl.float64)
    elif kind == jobs.FLOAT16:
        value = _narrow_value(words, jobs.FLOAT16).to(tl.float64)
    elif kind == jobs.FLOAT64:
        value = words.to(tl.float64, bitcast=True)
    elif kind == jobs.SIGNED:
        unused = 64 - 8 * itemsize
        value = (words.to(tl.int64, bitcast=True) << unused >> unused).to(tl.float64)
    elif kind == jobs.UNSIGNED:
        value = words.to(tl.float64)
    else:
        value = tl.load(byte_values + (kind - jobs.FIRST_BYTE_KIND) * 256 + words.to(tl.int32))
    return value


@triton.jit
def _signed(x, signs, block_hash, place, K: tl.constexpr):
    half = place // patterns.PAIR_DISTANCE
    sign = tl.load(_window(signs, block_hash, K) + half // 2 * patterns.PAIR_DISTANCE + place % patterns.PAIR_DISTANCE)
    return tl.where((sign < 0) != ((K & half & 1) == 1), -x, x)


@triton.jit
def _read_carefully(job, start, stop, part, count, keys, signs, byte_values, scale):
    """Any dtype, layout and numbers, in float64. Returns the largest finite magnitude."""
    address, kind, itemsize = tl.load(job + jobs.ADDRESS), tl.load(job + jobs.KIND), tl.load(job + jobs.ITEMSIZE)
    last_dim, is_complex = tl.load(job + jobs.NDIM) - 1, tl.load(job + jobs.IS_COMPLEX) != 0
    lane, nothing, none = tl.arange(0, LANES), tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.float64)
    nan, pos_inf, neg_inf, zero, finites = nothing, nothing, nothing, nothing, nothing
    low, high, total, squares, first, second, third, fourth = none + INF, none - INF, none, none, none, none, none, none
    fingerprint = tl.zeros([LANES], tl.uint64)

    while start < stop:
        rest = start + lane
        inside, offset, dim = rest < stop, tl.zeros_like(rest), tl.zeros_like(last_dim)
        while dim < last_dim:
            size = tl.load(job + jobs.SIZE + dim)
            outer = rest // size
            offset += (rest - outer * size) * tl.load(job + jobs.STRIDE + dim)
            rest = outer
            dim += 1
        offset += rest * tl.load(job + jobs.STRIDE + last_dim)
        words = _words(address, itemsize, offset, inside)
        x = _value(words, kind, itemsize, byte_values)
        other, counts = x, inside
        if is_complex:  # a whole number is counted at its real part
            counts = inside & (lane % 2 == 0)
            other = _value(_words(address, itemsize, offset + 1, counts), kind, itemsize, byte_values)
        is_number = (x == x) & (other == other)
        is_above = is_number & ((x == INF) | (other == INF))
        nan += (counts & ~is_number).to(tl.int32)
        pos_inf += (counts & is_above).to(tl.int32)
        neg_inf += (counts & is_number & ~is_above & ((x == -INF) | (other == -INF))).to(tl.int32)
        zero += (counts & (x == 0) & (other == 0)).to(tl.int32)

        block_hash, place = _hash(start // patterns.BLOCK), (start % patterns.BLOCK).to(tl.int32) + lane
        key = tl.load(keys + place).to(tl.uint32, bitcast=True).to(tl.uint64)
        fingerprint += _fold(words) * key * (block_hash | 1)
        finite = inside & (tl.abs(x) < INF)
        finites += finite.to(tl.int32)
        low = tl.where(finite & (x < low), x, low)
        high = tl.where(finite & (x > high), x, high)
        x = tl.where(finite, x, none) * scale
        total += x
        squares += x * x
        first += _signed(x, signs, block_hash, place, 0)
        second += _signed(x, signs, block_hash, place, 1)
        third += _signed(x, signs, block_hash, place, 2)
        fourth += _signed(x, signs, block_hash, place, 3)
        start += LANES

    lowest, highest = tl.min(low), tl.max(high)
    _put(part, count, rows.NAN, tl.sum(nan))
    _put(part, count, rows.POS_INF, tl.sum(pos_inf))
    _put(part, count, rows.NEG_INF, tl.sum(neg_inf))
    _put(part, count, rows.ZERO, tl.sum(zero))
    _put(part, count, rows.FINITE, tl.sum(finites))
    _put(part, count, rows.FINGERPRINT, tl.sum(fingerprint))
    _put_real(part, count, rows.MIN, lowest)
    _put_real(part, count, rows.MAX, highest)
    _put_sums(part, count, scale, total, tl.sum(squares), first, second, third, fourth)
    return tl.maximum(-lowest, highest)


@triton.jit
def _scale_for(peak):
    one, safe = tl.full([], 1.0, tl.float64), tl.full([], rows.SAFE_PEAK, tl.float64)
    rescale = tl.full([], rows.RESCALE, tl.float64)
    return tl.where(peak > safe, one / rescale, tl.where((peak > 0) & (peak < one / safe), rescale, one))


@triton.jit(do_not_specialize=["job_count"])
def read_parts(table, parts, keys, signs, byte_values, job_count, VERSION: tl.constexpr):
    """Each program reads one part of one tensor."""
    number, count = tl.program_id(0), tl.num_programs(0)
    found, beyond = tl.zeros([], tl.int32), job_count
    while beyond - found > 1:
        middle = (found + beyond) // 2
        is_reached = tl.load(table + middle * jobs.WIDTH + jobs.FIRST_PART) <= number
        found, beyond = tl.where(is_reached, middle, found), tl.where(is_reached, beyond, middle)
    job, part = table + found * jobs.WIDTH, parts + number
    numel, length = tl.load(job + jobs.NUMEL), tl.load(job + jobs.PART_BLOCKS) * patterns.BLOCK
    whole = numel - numel % patterns.BLOCK
    start = tl.minimum((number - tl.load(job + jobs.FIRST_PART)) * length, whole)
    stop = tl.where(start < whole, tl.minimum(start + length, whole), numel)

    order, is_done = tl.load(job + jobs.ORDER), tl.zeros([], tl.int1)
    is_narrow = (tl.load(job + jobs.KIND) <= jobs.FLOAT16) & (tl.load(job + jobs.IS_COMPLEX) == 0)
    if is_narrow & (start < whole) & (tl.load(job + jobs.ADDRESS) % 16 == 0):
        if order == jobs.ADJACENT:
            is_done = _read_floats(job, start, stop, part, count, keys, signs, False)
        elif order == jobs.IN_RUNS:
            is_done = _read_floats(job, start, stop, part, count, keys, signs, True)
    scale = tl.full([], 1.0, tl.float64)
    while ~is_done:
        needed = _scale_for(_read_carefully(job, start, stop, part, count, keys, signs, byte_values, scale))
        is_done, scale = needed == scale, needed


@triton.jit
def _reals(column, part, stop, absent):
    return tl.where(part < stop, tl.load(column + part, part < stop, 0).to(tl.float64, bitcast=True), absent)


@triton.jit
def _largest(column, start, stop, sign, TILE: tl.constexpr):
    largest = tl.full([TILE], -INF, tl.float64)
    while start < stop:
        largest = tl.maximum(largest, _reals(column, start + tl.arange(0, TILE), stop, -sign * INF) * sign)
        start += TILE
    return tl.max(largest)


@triton.jit(do_not_specialize=["count"])
def join_parts(table, parts, results, byte_values, count, TILE: tl.constexpr, VERSION: tl.constexpr):
    """Each program fills one column of one tensor's row, in a fixed order: atomics would round differently each run."""
    job, column = table + tl.program_id(0) * jobs.WIDTH, tl.program_id(1)
    kind, itemsize, numel = tl.load(job + jobs.KIND), tl.load(job + jobs.ITEMSIZE), tl.load(job + jobs.NUMEL)
    start = tl.load(job + jobs.FIRST_PART)
    stop, count = start + tl.load(job + jobs.PARTS), count.to(tl.int64)
    own = parts + count * column

    if column == rows.NUMEL:
        word = numel
    elif column == rows.ITEMSIZE:
        word = itemsize
    elif column < rows.MIN:
        counted = tl.zeros([TILE], tl.int64)
        while start < stop:
            counted += tl.load(own + start + tl.arange(0, TILE), start + tl.arange(0, TILE) < stop, 0)
            start += TILE
        word = tl.sum(counted)
    elif column < rows.SCALE:
        sign = tl.where(column == rows.MIN, -1.0, 1.0)
        word = (_largest(own, start, stop, sign, TILE) * sign).to(tl.int64, bitcast=True)
    elif column < rows.SAMPLE:
        scale = tl.full([], 1.0, tl.float64)
        if kind == jobs.FLOAT64:
            below = _largest(parts + count * rows.MIN, start, stop, -1.0, TILE)
            scale = _scale_for(tl.maximum(below, _largest(parts + count * rows.MAX, start, stop, 1.0, TILE)))
        added = tl.zeros([TILE], tl.float64)
        while start < stop:
            part = start + tl.arange(0, TILE)
            # Only a part that is all zeros can have a smaller scale than the whole.
            factor = tl.minimum(scale / _reals(parts + count * rows.SCALE, part, stop, 1.0), 1.0)
            added += _reals(own, part, stop, 0.0) * factor * tl.where(column == rows.SQUARES, factor, 1.0)
            start += TILE
        word = tl.where(column == rows.SCALE, scale, tl.sum(added)).to(tl.int64, bitcast=True)
    else:
        offset = tl.load(job + jobs.SAMPLE + column - rows.SAMPLE)
        sample = _value(_words(tl.load(job + jobs.ADDRESS), itemsize, offset, numel > 0), kind, itemsize, byte_values)
        word = tl.where(numel > 0, sample, float("nan")).to(tl.int64, bitcast=True)
    tl.store(results + tl.program_id(0) * rows.WIDTH + column, word)
