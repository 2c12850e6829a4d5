#include "internal.h"

/* Far above any memory, and low enough that no product below overflows. */
static const int64_t LARGEST = (int64_t)1 << 52;

enum { TRANSPOSED_ROW_BYTES = 4 * CACHE_LINE, MOST_SCRATCH_BYTES = 8 << 20 };

static bool count_elements(int ndim, const int64_t *shape, const int64_t *strides, int64_t *numel) {
    *numel = 1;
    for (int dim = 0; dim < ndim; dim++) {
        if (shape[dim] < 0 || strides[dim] < 0) return false;
        if (shape[dim] == 0) *numel = 0;
    }
    for (int dim = 0; dim < ndim && *numel; dim++) {
        if (shape[dim] > LARGEST / *numel || (shape[dim] > 1 && strides[dim] > LARGEST / shape[dim])) return false;
        *numel *= shape[dim];
    }
    return true;
}

static bool merge_dimensions(int ndim, const int64_t *shape, const int64_t *strides, stats_plan *plan) {
    for (int dim = 0; dim < ndim && plan->numel; dim++) {
        if (shape[dim] == 1) continue;
        int64_t stride = strides[dim] * plan->itemsize;
        if (plan->ndim == 0 || plan->strides[plan->ndim - 1] != stride * shape[dim]) {
            if (plan->ndim == STATS_MAX_DIMS) return false;
            plan->shape[plan->ndim++] = 1;
        }
        plan->shape[plan->ndim - 1] *= shape[dim];
        plan->strides[plan->ndim - 1] = stride;
    }
    if (plan->ndim == 0) {
        plan->ndim = 1;
        plan->shape[0] = plan->numel;
        plan->strides[0] = plan->itemsize;
    }
    plan->inner[plan->ndim - 1] = 1;
    for (int dim = plan->ndim - 1; dim > 0; dim--) plan->inner[dim - 1] = plan->inner[dim] * plan->shape[dim];
    return true;
}

/* A transposed tensor is gathered in enough rows at once to use every cache line that is fetched. */
static void choose_span(stats_plan *plan) {
    int last = plan->ndim - 1;
    plan->transposed_dim = -1;
    plan->span = CHUNK;
    plan->granule = 1;
    for (int dim = 0; dim < last && plan->strides[last] > plan->itemsize; dim++)
        if (plan->strides[dim] == plan->itemsize) plan->transposed_dim = dim;
    if (plan->transposed_dim < 0) return;
    int64_t row = plan->inner[plan->transposed_dim], most = MOST_SCRATCH_BYTES / plan->itemsize;
    int64_t wanted = row * LESSER(TRANSPOSED_ROW_BYTES / plan->itemsize, plan->shape[plan->transposed_dim]);
    plan->span = (LESSER(wanted, most) + CHUNK - 1) / CHUNK * CHUNK;
    if (8 * row <= plan->span) plan->granule = row;
}

static void locate_samples(stats_plan *plan) {
    for (int index = 0; index < STATS_SAMPLES && plan->numel; index++) {
        int64_t real = sample_position(reals_in(plan, plan->numel), index), position = real / reals_in(plan, 1);
        plan->sample_offsets[index] = real % reals_in(plan, 1) * itemsize_of(plan->dtype);
        for (int dim = 0; dim < plan->ndim; dim++)
            plan->sample_offsets[index] += position / plan->inner[dim] % plan->shape[dim] * plan->strides[dim];
    }
}

static bool lay_out(int ndim, const int64_t *shape, const int64_t *strides, stats_plan *plan) {
    plan->itemsize = (int)reals_in(plan, itemsize_of(plan->dtype));
    if (!count_elements(ndim, shape, strides, &plan->numel)) return false;
    if (!merge_dimensions(ndim, shape, strides, plan)) return false;
    plan->contiguous = plan->ndim == 1 && plan->strides[0] == plan->itemsize && !plan->is_conjugated;
    choose_span(plan);
    locate_samples(plan);
    return true;
}

bool stats_plan_for(stats_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides, stats_plan *plan) {
    *plan = (stats_plan){.dtype = dtype};
    return (unsigned)dtype < STATS_DTYPE_COUNT && lay_out(ndim, shape, strides, plan);
}

bool stats_complex_plan_for(stats_dtype part, bool is_conjugated, int ndim, const int64_t *shape,
                            const int64_t *strides, stats_plan *plan) {
    *plan = (stats_plan){.dtype = part, .is_complex = true, .is_conjugated = is_conjugated};
    bool is_float = part == STATS_FLOAT16 || part == STATS_FLOAT32 || part == STATS_FLOAT64;
    return is_float && lay_out(ndim, shape, strides, plan);
}
