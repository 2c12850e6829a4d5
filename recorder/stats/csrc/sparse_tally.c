/* Adds up the totals of a sparse tensor's elements, a block of them at a time. */
#include "sparse.h"

void stats_begin_tally(tally *sum, const stats_entries *entries) {
    *sum = (tally){
        .entries = entries,
        .run = (int64_t)((uint64_t)entries->run << entries->plan->is_complex),
        .run_step = (int64_t)((uint64_t)entries->run_step << entries->plan->is_complex),
        .all = no_totals(),
    };
    for (int index = 0; index < STATS_SAMPLES; index++)
        sum->sample_positions[index] = sample_position(reals_in(entries->plan, entries->numel), index);
}

/* By the low bits of the blocks' numbers, which any processor compares several at a time. */
static bool may_hold_sample(const tally *sum, runs where) {
    int found = 0;
    for (int run = 0; run < where.count; run++)
        for (int index = 0; index < STATS_SAMPLES; index++)
            found |= -((uint32_t)where.positions[run] / BLOCK == (uint32_t)sum->sample_positions[index] / BLOCK);
    return found;
}

static void take_samples(tally *sum, const char *values, runs where) {
    stats_dtype dtype = sum->entries->plan->dtype;
    for (int run = 0; run < where.count; run++) {
        uint64_t length = where.lengths ? where.lengths[run] : 1;
        for (int index = 0; index < STATS_SAMPLES; index++) {
            uint64_t place = (uint64_t)sum->sample_positions[index] - where.positions[run];
            if (place < length) sum->samples[index] = stats_real_at(values + place * itemsize_of(dtype), dtype);
        }
        values += length * itemsize_of(dtype);
    }
}

static void add_block(tally *sum, const char *values, int count, runs where) {
    const stats_plan *plan = sum->entries->plan;
    totals block;
    stats_loops->scattered(values, plan->dtype, count, where, &block);
    if (plan->is_complex) stats_loops->count_whole(values, plan->dtype, count, &block);
    stats_merge(&sum->all, &block);
    if (may_hold_sample(sum, where)) take_samples(sum, values, where);
    sum->added += count;
}

/* Cuts a slab of each entry into runs, at the ends of its rows and of the dense tensor's blocks. */
static runs runs_of(const tally *sum, slab part, const int64_t *entries, int count, int64_t *positions, int *lengths) {
    int64_t first_offset = part.first / sum->run * sum->run_step, first_column = part.first % sum->run;
    int found = 0;
    for (int entry = 0; entry < count; entry++) {
        int64_t offset = first_offset, column = first_column;
        for (int left = part.width; left; found++) {
            if (column == sum->run) column = 0, offset += sum->run_step;
            uint64_t position = positions[found] = entries[entry] + offset + column;
            int length = lengths[found] = (int)LESSER(LESSER(left, sum->run - column), BLOCK - (int)(position % BLOCK));
            column += length;
            left -= length;
        }
    }
    return (runs){positions, lengths, found};
}

void stats_tally(tally *sum, slab part, const int64_t *entries, const char *values, int64_t count) {
    int size = itemsize_of(sum->entries->plan->dtype), most = BLOCK / part.width, lengths[BLOCK];
    int64_t positions[BLOCK];
    for (int64_t done = 0; done < count; done += most) {
        int taken = (int)LESSER(most, count - done);
        runs where = {entries + done, NULL, taken};
        if (part.first || part.width > 1) where = runs_of(sum, part, entries + done, taken, positions, lengths);
        add_block(sum, values + done * part.width * size, taken * part.width, where);
    }
}

void stats_finish_tally(const tally *sum, stats_measurement *result) {
    const stats_plan *plan = sum->entries->plan;
    totals all = sum->all, absent = {.zero = sum->entries->numel - sum->added / reals_in(plan, 1)};
    if (absent.zero) stats_merge(&all, &absent);
    stats_finish(&all, plan->dtype, reals_in(plan, sum->entries->numel), sum->samples, result);
}
