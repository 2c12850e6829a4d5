/* The twins of `Values._measure` and `Values._attach` in values.py. */
#include "twins.h"

/* NULL where the memory cannot be read directly. */
static const char *first_element(Scope *s, const Location *at) {
    int64_t address = integer(s, CALL(s, bound.data_ptr, at->memory));
    if (forgive(s, PyExc_RuntimeError) || !address) return NULL;
    int64_t offset = integer(s, at->offset), itemsize = GET_INTEGER(s, at->layout, "itemsize");
    int64_t end = (offset + GET_INTEGER(s, at->layout, "span")) * itemsize;
    bool fits = end <= integer(s, CALL(s, bound.nbytes, at->memory));
    return fits && !s->failed ? (const char *)(uintptr_t)address + offset * itemsize : NULL;
}

static Object boxed_real(Scope *s, double number) { return s->failed ? NULL : own(s, PyFloat_FromDouble(number)); }

Object values_measure(Scope *s, Object values, const Location *at) {
    if (s->failed) return NULL;
    Object capsule = GET(s, at->layout, "plan");
    const char *data = capsule == Py_None ? NULL : first_element(s, at);
    if (!data) return METHOD(s, "_measure", values, at->tensor, at->memory, at->layout, at->offset);
    const stats_plan *plan = PyCapsule_GetPointer(capsule, STATS_PLAN_CAPSULE);
    stats_measurement found;
    if (!plan) return own(s, NULL);
    if (!bound.measure(data, plan, &found)) return own(s, PyErr_NoMemory());
    Object summary = own(s, PyBytes_FromStringAndSize((char *)&found.summary, sizeof found.summary));
    Object fields = TUPLE(s, summary, boxed(s, found.kinds), boxed_real(s, found.peak), boxed_real(s, found.floor));
    return new_named_tuple(s, bound.Measurement, fields);
}

Object values_attach(Scope *s, Object values, Object value, Object measurement) {
    struct __attribute__((packed)) {
        int32_t value;
        char summary[sizeof(stats_summary)];
    } row = {.value = (int32_t)GET_INTEGER(s, value, "index")};
    Object rows = GET(s, values, "_rows");
    bool is_usual = GET_TRUTH(s, rows, "keeps_samples") && is_exactly(measurement, bound.Measurement);
    Object summary = is_usual ? item(s, measurement, MEASURED_PACKED) : NULL;
    if (!summary || !PyBytes_Check(summary) || PyBytes_GET_SIZE(summary) != sizeof row.summary)
        return METHOD(s, "_attach", values, value, measurement);
    memcpy(row.summary, PyBytes_AS_STRING(summary), sizeof row.summary);
    SET(s, value, "measured", Py_True);
    SET(s, value, "measurement", measurement);
    extend(s, GET(s, rows, "summaries"), &row, sizeof row);
    return value;
}

bool value_is_non_finite(Scope *s, Object value) {
    Object measurement = GET(s, value, "measurement");
    return truth(s, measurement) && truth(s, item(s, measurement, MEASURED_KINDS));
}
