/* Summarises a sparse tensor: straight from its values, if its entries are in order. */
#include "float_state.h"
#include "sparse.h"

static stats_outcome tally_in_order(tally *sum) {
    const stats_entries *entries = sum->entries;
    int64_t size = reals_per_entry(entries), positions[BLOCK];
    char scratch[BLOCK * sizeof(double)];
    int most = (int)GREATER(BLOCK / size, 1);
    cursor at = {.entries = entries};
    for (int count; (count = stats_read_positions(&at, most, positions));) {
        if (at.is_out_of_order) return STATS_OUT_OF_ORDER;
        for (int64_t first = 0; first < size; first += BLOCK) {
            slab part = {first, (int)LESSER(BLOCK, size - first)};
            int64_t start = (at.next - count) * size + first;
            const char *values = stored_reals(entries, start, count * part.width, scratch);
            stats_tally(sum, part, positions, values, count);
        }
    }
    return at.has_bad_index ? STATS_BAD_INDEX : STATS_DONE;
}

stats_outcome stats_measure_sparse(const stats_entries *entries, bool merge, stats_measurement *result) {
    bool is_empty = !entries->plan->numel;
    if (!is_empty && entries->line_starts && !stats_line_starts_fit(entries)) return STATS_BAD_INDEX;
    float_state state = use_own_float_state(entries->plan->dtype);
    tally sum;
    stats_begin_tally(&sum, entries);
    stats_outcome outcome = is_empty ? STATS_DONE : merge ? stats_tally_merged(&sum) : tally_in_order(&sum);
    if (outcome == STATS_DONE) stats_finish_tally(&sum, result);
    restore_float_state(state);
    return outcome;
}
