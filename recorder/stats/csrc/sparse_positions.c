/* Turns a sparse tensor's indices into positions. Torch does not check them, so they may hold anything. */
#include "sparse.h"

INLINE int64_t index_at(const char *from, int size) {
    int64_t wide;
    int32_t narrow;
    if (size == 8) return memcpy(&wide, from, 8), wide;
    return memcpy(&narrow, from, 4), narrow;
}

INLINE int64_t line_start(const stats_entries *entries, int64_t batch, int64_t line) {
    int size = entries->index_size;
    return index_at(entries->line_starts + (batch * (entries->lines + 1) + line) * size, size);
}

bool stats_line_starts_fit(const stats_entries *entries) {
    for (int64_t batch = 0; batch < entries->batches; batch++) {
        if (line_start(entries, batch, 0) != 0) return false;
        if (line_start(entries, batch, entries->lines) != entries->count / entries->batches) return false;
        for (int64_t line = 0; line < entries->lines; line++)
            if (line_start(entries, batch, line) > line_start(entries, batch, line + 1)) return false;
    }
    return true;
}

/* False if an index is outside its dimension. The arithmetic is unsigned, so that such an index does no harm. */
INLINE bool add_dimension(const cursor *at, int dim, int size, int count, uint64_t *positions) {
    const stats_entries *entries = at->entries;
    int64_t stride = entries->index_strides[1];
    const char *from = entries->indices + dim * entries->index_strides[0] + at->next * stride;
    uint64_t step = (uint64_t)entries->steps[dim] << entries->plan->is_complex, limit = entries->sizes[dim];
    for (int i = 0; i < count; i++, from += stride) {
        uint64_t index = index_at(from, size);
        if (index >= limit) return false;
        positions[i] = (dim ? positions[i] : 0) + index * step;
    }
    return true;
}

/* A layout that is not compressed is one long line. False if there is none left. */
INLINE bool begin_line(cursor *at, int64_t batch_entries, int64_t batch_step) {
    const stats_entries *entries = at->entries;
    at->least = 0;
    if (!entries->line_starts) return at->line_end = entries->count, true;
    if (at->lines_begun == entries->lines) {
        if (++at->batch == entries->batches) return false;
        at->lines_begun = 0;
    }
    uint64_t position = (uint64_t)at->batch * batch_step + (uint64_t)at->lines_begun * entries->line_step;
    at->line_position = position << entries->plan->is_complex;
    at->line_end = at->batch * batch_entries + line_start(entries, at->batch, ++at->lines_begun);
    return true;
}

INLINE bool add_lines(cursor *at, int count, uint64_t *positions) {
    int64_t batches = GREATER(at->entries->batches, 1);
    int64_t batch_entries = at->entries->count / batches, batch_step = at->entries->numel / batches;
    for (int i = 0; i < count;) {
        while (at->line_end <= at->next + i)
            if (!begin_line(at, batch_entries, batch_step)) return false;
        uint64_t least = at->least, start = at->line_position;
        bool is_out_of_order = false;
        for (int end = (int)LESSER(count, at->line_end - at->next); i < end; i++) {
            is_out_of_order |= positions[i] < least;
            least = positions[i] + 1;
            positions[i] += start;
        }
        at->least = least;
        at->is_out_of_order |= is_out_of_order;
    }
    return true;
}

int stats_read_positions(cursor *at, int most, int64_t *positions) {
    const stats_entries *entries = at->entries;
    int count = (int)LESSER(most, entries->count - at->next);
    uint64_t *sums = (uint64_t *)positions;
    bool fits = true, is_wide = entries->index_size == 8;
    if (!entries->ndim) memset(sums, 0, (size_t)count * sizeof *sums);
    for (int dim = 0; dim < entries->ndim && fits; dim++)
        fits = is_wide ? add_dimension(at, dim, 8, count, sums) : add_dimension(at, dim, 4, count, sums);
    bool needs_lines = entries->line_starts || !at->is_out_of_order;
    at->has_bad_index = !fits || (needs_lines && !add_lines(at, count, sums));
    at->next += count;
    return at->has_bad_index ? 0 : count;
}
