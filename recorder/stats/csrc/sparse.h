/* Shared by the files that summarise sparse tensors. Positions and widths count real numbers.
 *
 * Every total is a sum over positions, so entries can be taken in any order once no two share a position.
 */
#ifndef NANANALYZE_SPARSE_H
#define NANANALYZE_SPARSE_H

#include "internal.h"

/* Goes through the entries in the order in which they are stored. It starts as {entries}. */
typedef struct {
    const stats_entries *entries;
    int64_t next;               /* the first entry that has not been read */
    int64_t batch, lines_begun; /* where `next` is, in a compressed layout */
    int64_t line_end;
    uint64_t line_position, least; /* in order, the next entry lies at least `least` beyond its line's position */
    bool is_out_of_order, has_bad_index;
} cursor;

bool stats_line_starts_fit(const stats_entries *entries);

/* The first position of each of the next entries, at most `most` of them. Returns how many, and 0 at a bad index. */
int stats_read_positions(cursor *at, int most, int64_t *positions);

/* The same part of every entry: `width` reals, at most a BLOCK, from the one numbered `first`. */
typedef struct {
    int64_t first;
    int width;
} slab;

INLINE int64_t reals_per_entry(const stats_entries *entries) {
    return reals_in(entries->plan, entries->plan->numel / entries->count);
}

/* `count` reals of the values, from the one numbered `first`. They are copied to `scratch` if they are strided. */
INLINE const char *stored_reals(const stats_entries *entries, int64_t first, int64_t count, char *scratch) {
    const stats_plan *plan = entries->plan;
    if (plan->contiguous) return entries->values + first * itemsize_of(plan->dtype);
    stats_gather(entries->values, plan, first >> plan->is_complex, count >> plan->is_complex, scratch);
    return scratch;
}

/* The totals of the elements that have been added so far. */
typedef struct {
    const stats_entries *entries;
    int64_t run, run_step, added;
    totals all;
    int64_t sample_positions[STATS_SAMPLES];
    double samples[STATS_SAMPLES];
} tally;

void stats_begin_tally(tally *sum, const stats_entries *entries);

/* Add a slab of `count` entries, given their first positions. The slabs lie side by side in `values`. */
void stats_tally(tally *sum, slab part, const int64_t *entries, const char *values, int64_t count);

void stats_finish_tally(const tally *sum, stats_measurement *result);

/* Add all the entries, after adding up those that share a position. */
stats_outcome stats_tally_merged(tally *sum);

/* to += from, as torch adds elements of the dtype. */
void stats_add_values(char *to, const char *from, int count, stats_dtype dtype, bool is_bool);

#endif
