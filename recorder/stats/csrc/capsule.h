/* How another extension calls the kernel:
 *
 *     stats_measure_function measure = (stats_measure_function)PyCapsule_Import(STATS_MEASURE_CAPSULE, 0);
 *     const stats_plan *plan = PyCapsule_GetPointer(what_plan_for_returned, STATS_PLAN_CAPSULE);
 *
 * Import `recorder.stats` first. Hold the GIL; the call lets go of it only for a large tensor.
 */
#ifndef NANANALYZE_CAPSULE_H
#define NANANALYZE_CAPSULE_H

#include "kernel.h"

#define STATS_MEASURE_CAPSULE "recorder.stats._kernel.MEASURE"
#define STATS_PLAN_CAPSULE "recorder.stats.plan"

/* Below this, taking the GIL back from another thread could cost more than the whole pass. */
enum { RELEASE_GIL_ELEMENTS = 1 << 21 };

/* False if memory ran out. It sets no Python error. */
typedef bool (*stats_measure_function)(const void *data, const stats_plan *plan, stats_measurement *result);

#endif
