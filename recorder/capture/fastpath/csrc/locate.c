/* The twin of `Values._locate` in values.py. */
#include "twins.h"

enum { MOST_DIMS = 8 };

static Object layout_by_getters(Scope *s, Object values, Object tensor) {
    Object dtype = get_described(s, tensor, bound.dtype), shape = get_described(s, tensor, bound.shape);
    Object device = truth(s, get_described(s, tensor, bound.is_cpu)) ? Py_True : get_described(s, tensor, bound.device);
    Object layout = find(s, GET(s, values, "_layouts"), TUPLE(s, dtype, shape, CALL(s, bound.stride, tensor), device, boxed(s, 0)));
    /* A conjugate view finds the layout of its base, but no complex layout is plain. */
    if (!layout || !GET_TRUTH(s, layout, "is_plain")) return NULL;
    return GET(s, layout, "plan") != Py_None || GET_TRUTH(s, layout, "is_late") ? layout : NULL;
}

/* A second key for the same layout, several times cheaper to make and to find. NULL where there is none. */
static Object short_key(Scope *s, Object tensor) {
    Description found;
    if (s->failed || !bound.describe) return NULL;
    if (bound.describe(tensor, &found)) return PyErr_Clear(), NULL;
    if (found.ndim > MOST_DIMS || (found.ndim && !found.strides)) return NULL;
    /* torch's own dtype, since several can share one of DLPack's. */
    int64_t dtype = (int64_t)(uintptr_t)get_described(s, tensor, bound.dtype);
    int64_t words[3 + 2 * MOST_DIMS] = {dtype, found.device_type, found.device_index}, *next = words + 3;
    for (int dim = 0; dim < found.ndim; dim++) {
        *next++ = found.shape[dim];
        *next++ = found.strides[dim];
    }
    return s->failed ? NULL : own(s, PyBytes_FromStringAndSize((char *)words, (char *)next - (char *)words));
}

static Object layout_of(Scope *s, Object values, Object tensor) {
    if (truth(s, CALL(s, bound.is_neg, tensor))) return NULL;
    Object key = short_key(s, tensor), layouts = GET(s, values, "_layouts");
    Object layout = key ? find(s, layouts, key) : NULL;
    if (!layout && (layout = layout_by_getters(s, values, tensor)) && key) store(s, layouts, key, layout);
    return layout;
}

static Object new_storage(Scope *s, Object values, Object memory, Object key) {
    Object storages = GET(s, values, "_storages"), storage = new_object(s, bound.Storage);
    Object id = boxed(s, GET_INTEGER(s, values, "_storage_count") + 1);
    SET(s, values, "_storage_count", id);
    SET(s, storage, "id", id);
    SET(s, storage, "version", boxed(s, 0));
    SET(s, storage, "flags", boxed(s, VALUE_OUTSIDE));
    SET(s, storage, "stamp", GET(s, values, "_stamp"));
    SET(s, storage, "values", new_dict(s));
    SET(s, storage, "earlier", Py_None);
    SET(s, storage, "names", Py_None);
    SET(s, storage, "trusted", Py_False);
    SET(s, storage, "model_pass", boxed(s, 0));
    SET(s, storage, "trail", Py_None);
    Object forget = CALL(s, bound.partial, GET(s, storages, "pop"), key);
    SET(s, storage, "watcher", s->failed ? NULL : own(s, PyWeakref_NewRef(memory, forget)));
    store(s, storages, key, storage);
    return storage;
}

static Object storage_of(Scope *s, Object values, Object memory) {
    Object key = boxed(s, (int64_t)(uintptr_t)memory), storage = find(s, GET(s, values, "_storages"), key);
    if (!storage) return new_storage(s, values, memory, key);
    if (GET_INTEGER(s, storage, "stamp") != GET_INTEGER(s, values, "_stamp")) {
        Object declared = GET(s, storage, "values");
        SET(s, storage, "stamp", GET(s, values, "_stamp"));
        if (truth(s, declared)) SET(s, storage, "earlier", declared);
        SET(s, storage, "values", new_dict(s));
    }
    return storage;
}

bool values_locate(Scope *s, Object values, Object tensor, Location *at) {
    if (s->failed || !is_plain(tensor)) return false;
    at->tensor = tensor;
    at->memory = CALL(s, bound.untyped_storage, tensor);
    at->layout = layout_of(s, values, tensor);
    if (forgive(s, PyExc_RuntimeError) || !at->layout) return false;
    at->storage = storage_of(s, values, at->memory);
    at->offset = CALL(s, bound.storage_offset, tensor);
    at->geometry = TUPLE(s, GET(s, at->layout, "string_id"), at->offset);
    return !s->failed;
}
