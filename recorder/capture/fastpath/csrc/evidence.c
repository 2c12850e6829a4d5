/* The twin of `Evidence.copy_originals` in evidence.py, where known summaries rule out harm (bounds.py). */
#include "twins.h"

#include <math.h>

static bool operands_are_small(Scope *s, Object call, double limit) {
    Object inputs = GET(s, call, "inputs"), scalars = GET(s, call, "scalars");
    for (Py_ssize_t place = 0; place < length(s, inputs); place++) {
        Object value = item(s, inputs, place), measurement = GET(s, value, "measurement");
        if (!is_exactly(measurement, bound.Measurement) || truth(s, item(s, measurement, MEASURED_KINDS))) return false;
        if (real(s, item(s, measurement, MEASURED_PEAK)) > limit) return false;
        if (real(s, GET(s, GET(s, value, "layout"), "safe_peak")) < limit) return false;
    }
    for (Py_ssize_t place = 0; place < length(s, scalars); place++)
        if (!(fabs(real(s, item(s, scalars, place))) <= limit)) return false;
    return true;
}

/* False also where the divisor is no tensor. */
static bool divisors_are_large(Scope *s, Object call, double limit) {
    Object inputs = GET(s, call, "inputs"), divisors = GET(s, GET(s, call, "form"), "divisors");
    for (Py_ssize_t index = 0; index < length(s, divisors); index++) {
        Object divisor = item(s, inputs, integer(s, item(s, divisors, index)));
        if (!(real(s, item(s, GET(s, divisor, "measurement"), MEASURED_FLOOR)) * limit >= 1)) return false;
    }
    return length(s, divisors) > 0;
}

static bool cannot_go_bad(Scope *s, Object call) {
    Object growth = GET(s, GET(s, call, "operator"), "growth");
    if (growth != bound.growth_product && growth != bound.growth_quotient) return growth == bound.growth_never;
    Object written = item(s, GET(s, call, "inputs"), integer(s, item(s, GET(s, GET(s, call, "form"), "written"), 0)));
    double limit = real(s, GET(s, GET(s, written, "layout"), "safe_peak"));
    return operands_are_small(s, call, limit) && (growth == bound.growth_product || divisors_are_large(s, call, limit));
}

Object evidence_copy_originals(Scope *s, Object evidence, Object call) {
    bool is_pending = GET_TRUTH(s, GET(s, evidence, "_backlog"), "is_pending");
    if (!is_pending && !GET_TRUTH(s, evidence, "has_requests") && cannot_go_bad(s, call)) return Py_None;
    return METHOD(s, "copy_originals", evidence, call);
}
