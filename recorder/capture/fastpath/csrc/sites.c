/* The twin of `Sites.site_of` in sites.py. Its keys are bytes, so they never meet the definition's. */
#include "twins.h"

#include <frameobject.h>

#if PY_VERSION_HEX < 0x030B0000
#define PyFrame_GetLasti(frame) ((frame)->f_lasti)
#endif

enum { MOST_FRAMES = 256 };

typedef struct {
    uintptr_t code, instruction;
} Place;

static bool is_frame(Object object) { return object && PyFrame_Check(object); }

static Object caller_of(Scope *s, Object frame) {
    Object caller = (Object)PyFrame_GetBack((PyFrameObject *)frame);
    return caller || PyErr_Occurred() ? own(s, caller) : Py_None;
}

Object outer_frame(Scope *s, Object frame, int64_t depth) {
    while (depth-- && !s->failed && is_frame(frame)) frame = caller_of(s, frame);
    return frame;
}

Object sites_site_of(Scope *s, Object sites, Object caller) {
    Place places[MOST_FRAMES];
    size_t count = 0;
    for (Object frame = caller; !s->failed && is_frame(frame); frame = caller_of(s, frame)) {
        if (count == MOST_FRAMES) return DEFINITION(s, "site_of", sites, caller);
        PyCodeObject *code = PyFrame_GetCode((PyFrameObject *)frame);
        places[count++] = (Place){(uintptr_t)code, (uintptr_t)PyFrame_GetLasti((PyFrameObject *)frame)};
        Py_DECREF(code);
    }
    if (s->failed) return NULL;
    Object key = own(s, PyBytes_FromStringAndSize((char *)places, (Py_ssize_t)(count * sizeof(Place))));
    Object site = find(s, GET(s, sites, "_sites"), key);
    if (site) return site;
    Object frames = CALL(s, (Object)&PyList_Type, CALL(s, bound.frames_from, caller));
    return METHOD(s, "_new_site", sites, key, frames);
}
