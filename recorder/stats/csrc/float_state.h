/* The caller may be flushing denormals or rounding its own way. That must neither change a summary nor be changed. */
#ifndef NANANALYZE_FLOAT_STATE_H
#define NANANALYZE_FLOAT_STATE_H

#include "internal.h"

#ifdef __x86_64__
#include <xmmintrin.h>

typedef unsigned float_state;

INLINE float_state use_own_float_state(stats_dtype dtype) {
    enum { DEFAULTS = 0x1F80, FLUSH_RESULTS = 0x8000 }; /* a square that underflows is slow, and is never used */
    float_state state = _mm_getcsr();
    _mm_setcsr(dtype == STATS_FLOAT64 ? DEFAULTS : DEFAULTS | FLUSH_RESULTS);
    return state;
}

INLINE void restore_float_state(float_state state) { _mm_setcsr(state); }
#else
#include <fenv.h>

typedef fenv_t float_state;

INLINE float_state use_own_float_state(stats_dtype dtype) {
    (void)dtype;
    float_state state;
    fegetenv(&state);
    fesetenv(FE_DFL_ENV);
    return state;
}

INLINE void restore_float_state(float_state state) { fesetenv(&state); }
#endif

#endif
