/* Adds up the entries that share a position, in a hash table that is much smaller than the tensor.
 * Each pass over the indices serves the positions whose hashes lie in one range. */
#include <stdlib.h>

#include "float_state.h"
#include "sparse.h"

enum { LEAST_TABLE_BYTES = 4 << 20, SHARE_OF_TENSOR = 8, EMPTY = -1, LOOK_AHEAD = 16 };

typedef struct {
    tally *sum;
    slab part;
    int64_t entry_size;  /* in reals */
    size_t bytes;        /* of a slab */
    int64_t slots, used;
    int64_t *positions;
    char *values;
    int64_t read[BLOCK], chosen[BLOCK], homes[BLOCK];
    char scratch[BLOCK * sizeof(double)];
} table;

/* One to one, so a range of one hash holds one position. */
INLINE uint64_t range_hash(int64_t position) { return (uint64_t)position * 0x9E3779B97F4A7C15u; }

INLINE int64_t home_of(const table *t, int64_t position) {
    return (int64_t)((mix((uint64_t)position) >> 32) * (uint64_t)t->slots >> 32);
}

INLINE void copy_slab(char *to, const char *from, size_t bytes) {
    if (bytes == 4) memcpy(to, from, 4);
    else if (bytes == 8) memcpy(to, from, 8);
    else memcpy(to, from, bytes);
}

/* False if the table is full. The entries that `chosen` numbers from `base` have their positions in `read`. */
static bool insert(table *t, int64_t base, int count) {
    const stats_entries *entries = t->sum->entries;
    for (int i = 0; i < count; i++) t->homes[i] = home_of(t, t->read[i]);
    for (int i = -LOOK_AHEAD; i < count; i++) {
        if (i + LOOK_AHEAD < count) {
            __builtin_prefetch(t->positions + t->homes[i + LOOK_AHEAD], 1);
            __builtin_prefetch(t->values + t->homes[i + LOOK_AHEAD] * t->bytes, 1);
        }
        if (i < 0) continue;
        int64_t slot = t->homes[i], first = (base + t->chosen[i]) * t->entry_size + t->part.first;
        while (t->positions[slot] != EMPTY && t->positions[slot] != t->read[i])
            if (++slot == t->slots) slot = 0;
        const char *from = stored_reals(entries, first, t->part.width, t->scratch);
        char *to = t->values + slot * t->bytes;
        if (t->positions[slot] != EMPTY) {
            stats_add_values(to, from, t->part.width, entries->plan->dtype, entries->is_bool);
        } else {
            if (++t->used > t->slots - t->slots / 8 - 1) return false;
            t->positions[slot] = t->read[i];
            copy_slab(to, from, t->bytes);
        }
    }
    return true;
}

static bool fill(table *t, cursor *at, uint64_t low, uint64_t high) {
    memset(t->positions, EMPTY, (size_t)t->slots * sizeof(int64_t));
    t->used = 0;
    for (int count; (count = stats_read_positions(at, BLOCK, t->read));) {
        int kept = 0;
        for (int i = 0; i < count; i++) {
            int64_t position = t->read[kept] = t->read[i];
            t->chosen[kept] = i;
            kept += range_hash(position) - low <= high - low;
        }
        if (!insert(t, at->next - count, kept)) return false;
    }
    return true;
}

/* The slabs are moved together, so that they are summarised a block at a time. */
static void empty(table *t) {
    int count = 0, most = BLOCK / t->part.width;
    for (int64_t slot = 0; slot < t->slots; slot++) {
        bool is_used = (t->read[count] = t->positions[slot]) != EMPTY;
        if (t->bytes <= sizeof(double) || is_used) /* a small copy costs less than a branch that is hard to predict */
            copy_slab(t->scratch + count * t->bytes, t->values + slot * t->bytes, t->bytes);
        if ((count += is_used) == most) stats_tally(t->sum, t->part, t->read, t->scratch, count), count = 0;
    }
    stats_tally(t->sum, t->part, t->read, t->scratch, count);
}

/* The range includes `high`. False at a bad index. */
static bool tally_range(table *t, uint64_t low, uint64_t high) {
    cursor at = {.entries = t->sum->entries, .is_out_of_order = true};
    float_state state = use_own_float_state(STATS_FLOAT64); /* a denormal sum must not be flushed */
    bool had_room = fill(t, &at, low, high);
    restore_float_state(state);
    if (at.has_bad_index) return false;
    if (had_room) return empty(t), true;
    uint64_t middle = low + (high - low) / 2;
    return tally_range(t, low, middle) && tally_range(t, middle + 1, high);
}

/* Sets the table's size, and returns how many passes should each leave it two thirds full. */
static uint64_t choose_size(table *t, int64_t slab_bytes) {
    const stats_entries *entries = t->sum->entries;
    int64_t index_bytes = entries->count * entries->ndim * entries->index_size;
    int64_t room = (entries->plan->numel * entries->plan->itemsize + index_bytes) / SHARE_OF_TENSOR;
    int64_t most = LESSER(GREATER(room, LEAST_TABLE_BYTES) / (slab_bytes + (int64_t)sizeof(int64_t)), INT32_MAX);
    int64_t places = entries->numel / (entries->plan->numel / entries->count);
    int64_t wanted = LESSER(entries->count, places) * 3 / 2, passes = wanted / most + 1;
    t->slots = wanted / passes + GROUP;
    return (uint64_t)passes;
}

static bool tally_slabs(table *t, uint64_t passes) {
    uint64_t share = UINT64_MAX / passes;
    for (int64_t first = 0; first < t->entry_size; first += BLOCK) {
        t->part = (slab){first, (int)LESSER(BLOCK, t->entry_size - first)};
        t->bytes = (size_t)t->part.width * itemsize_of(t->sum->entries->plan->dtype);
        for (uint64_t pass = 0; pass < passes; pass++)
            if (!tally_range(t, pass * share, pass + 1 == passes ? UINT64_MAX : (pass + 1) * share - 1)) return false;
    }
    return true;
}

stats_outcome stats_tally_merged(tally *sum) {
    table *t = malloc(sizeof *t);
    if (!t) return STATS_NO_MEMORY;
    t->sum = sum;
    t->entry_size = reals_per_entry(sum->entries);
    int64_t slab_bytes = LESSER(t->entry_size, BLOCK) * itemsize_of(sum->entries->plan->dtype);
    uint64_t passes = choose_size(t, slab_bytes);
    t->positions = malloc((size_t)t->slots * sizeof(int64_t));
    t->values = calloc((size_t)t->slots, (size_t)slab_bytes);
    stats_outcome outcome = STATS_NO_MEMORY;
    if (t->positions && t->values) outcome = tally_slabs(t, passes) ? STATS_DONE : STATS_BAD_INDEX;
    free(t->values);
    free(t->positions);
    free(t);
    return outcome;
}
