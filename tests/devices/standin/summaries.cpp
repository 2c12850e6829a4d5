// The stand-in's form of recorder/stats/triton_kernels.py. It reads the same table of jobs, one element at a time.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT64, SIGNED, UNSIGNED, FIRST_BYTE_KIND };

struct Job {
    const char *address;
    int64_t first_part, parts, part_blocks, numel, kind, itemsize, is_complex, order, ndim;
    int64_t samples[3], sizes[6], strides[6];
};

struct Row {
    int64_t nan, pos_inf, neg_inf, zero;
    uint64_t fingerprint;
    int64_t numel, finite, itemsize;
    double min, max, scale, sum, squares, projections[4], samples[3];
};

struct Tables {
    const uint32_t *keys;
    const float *signs;
    const double *byte_values;
};

uint64_t fold(uint64_t word) { return word ^ word >> 32; }

uint64_t word_at(const Job &job, int64_t offset) {
    uint64_t word = 0;
    std::memcpy(&word, job.address + offset * job.itemsize, job.itemsize);
    return word;
}

double value_of(const Job &job, uint64_t word, const Tables &tables) {
    int unused = 64 - 8 * job.itemsize, exponent = word >> 10 & 31, mantissa = word & 1023;
    switch (job.kind) {
    case FLOAT32: return std::bit_cast<float>(uint32_t(word));
    case BFLOAT16: return std::bit_cast<float>(uint32_t(word) << 16);
    case FLOAT16:
        return (word >> 15 ? -1 : 1) * (exponent == 31 ? (mantissa ? NAN : INFINITY)
                                                       : std::ldexp(mantissa + (exponent ? 1024 : 0), std::max(exponent, 1) - 25));
    case FLOAT64: return std::bit_cast<double>(word);
    case SIGNED: return int64_t(word << unused) >> unused;
    case UNSIGNED: return word;
    default: return tables.byte_values[(job.kind - FIRST_BYTE_KIND) * 256 + word];
    }
}

Row totals(const Job &job, double scale, const Tables &tables) {
    Row row = {.numel = job.numel, .itemsize = job.itemsize, .min = INFINITY, .max = -INFINITY, .scale = scale};
    for (int64_t position = 0; position < job.numel; position++) {
        int64_t offset = 0, rest = position, dim = 0, place = position % 1024;
        for (; dim < job.ndim - 1; rest /= job.sizes[dim++]) offset += rest % job.sizes[dim] * job.strides[dim];
        offset += rest * job.strides[dim];
        uint64_t word = word_at(job, offset);
        uint64_t hash = fold(fold((position / 1024 + 1) * 0x9E3779B97F4A7C15u) * 0xD6E8FEB86659FD93u);
        row.fingerprint += fold(word) * tables.keys[place] * (hash | 1);
        double x = value_of(job, word, tables);
        if (!job.is_complex || position % 2 == 0) {
            double other = job.is_complex ? value_of(job, word_at(job, offset + 1), tables) : x;
            if (x != x || other != other) row.nan++;
            else if (x == INFINITY || other == INFINITY) row.pos_inf++;
            else if (x == -INFINITY || other == -INFINITY) row.neg_inf++;
            else row.zero += x == 0 && other == 0;
        }
        if (!std::isfinite(x)) continue;
        row.finite++, row.min = std::min(row.min, x), row.max = std::max(row.max, x);
        x *= scale, row.sum += x, row.squares += x * x;
        for (int k = 0; k < 4; k++) {
            uint64_t choice = hash >> (32 + 8 * k);
            int flip = 1 - 2 * int((choice >> 7 ^ (k & place / 8)) & 1);
            row.projections[k] += x * flip * tables.signs[(choice % 32 * 4 + k) * 8 + place / 16 * 8 + place % 8];
        }
    }
    for (int index = 0; index < 3; index++)
        row.samples[index] = job.numel ? value_of(job, word_at(job, job.samples[index]), tables) : NAN;
    return row;
}

}  // namespace

extern "C" void standin_summarise(const Job *jobs, long count, Row *rows, const uint32_t *keys, const float *signs,
                                  const double *byte_values) {
    for (long index = 0; index < count; index++) {
        Row &row = rows[index] = totals(jobs[index], 1, {keys, signs, byte_values});
        double peak = std::max(-row.min, row.max);
        if (peak > 0x1p400 || (peak > 0 && peak < 0x1p-400))
            row = totals(jobs[index], peak > 1 ? 0x1p-600 : 0x1p600, {keys, signs, byte_values});
    }
}
