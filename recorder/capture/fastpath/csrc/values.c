/* Twins of the methods of `Values` in values.py that say which value a tensor holds. */
#include "twins.h"

static Object new_value(Scope *s, Object index, const Location *at, int flags) {
    Object value = new_object(s, bound.Value);
    SET(s, value, "index", index);
    SET(s, value, "like", index);
    SET(s, value, "storage", s->failed ? NULL : own(s, PyWeakref_NewRef(at->storage, NULL)));
    SET(s, value, "layout", at->layout);
    SET(s, value, "offset", at->offset);
    SET(s, value, "flags", boxed(s, flags));
    SET(s, value, "measured", Py_False);
    SET(s, value, "measurement", Py_None);
    return value;
}

Object values_declare(Scope *s, Object values, const Location *at, int32_t like, int flags) {
    Object rows = GET(s, values, "_rows"), names = GET(s, at->storage, "names");
    Object named = truth(s, names) ? find(s, names, at->geometry) : NULL;
    ValueRow row = {
        .storage = GET_INTEGER(s, at->storage, "id"),
        .version = GET_INTEGER(s, at->storage, "version"),
        .layout = GET_INTEGER(s, at->layout, "string_id"),
        .offset = integer(s, at->offset),
        .like = like,
        .name = named ? integer(s, item(s, named, 0)) : NO_TEXT,
        .flags = flags | GET_INTEGER(s, at->storage, "flags") | (named ? integer(s, item(s, named, 1)) : 0),
    };
    Object index = GET(s, rows, "value_count"), value = new_value(s, index, at, row.flags);
    extend(s, GET(s, rows, "values"), &row, sizeof row);
    SET(s, rows, "value_count", boxed(s, integer(s, index) + 1));
    store(s, GET(s, at->storage, "values"), at->geometry, value);
    return value;
}

/* `Storage.note_write`, and the value that the write made. */
static Object declare_write(Scope *s, Object values, const Location *at, int flags) {
    SET(s, at->storage, "version", boxed(s, GET_INTEGER(s, at->storage, "version") + 1));
    SET(s, at->storage, "flags", boxed(s, flags));
    SET(s, at->storage, "values", new_dict(s));
    SET(s, at->storage, "earlier", Py_None);
    Object value = values_declare(s, values, at, NO_ROW, 0);
    return flags ? value : values_attach(s, values, value, values_measure(s, values, at));
}

/* Only a parameter or an optimizer's state, whose summary is carried over from an earlier step, is served here. */
static Object first_read(Scope *s, Object values, const Location *at, bool measure) {
    Object earlier = GET_TRUTH(s, at->storage, "trusted") ? GET(s, at->storage, "earlier") : Py_None;
    Object value = truth(s, earlier) ? find(s, earlier, at->geometry) : NULL;
    Object before = value && !(GET_INTEGER(s, value, "flags") & VALUE_REORDERED) ? GET(s, value, "measurement") : NULL;
    if (is_exactly(before, bound.Measurement)) return values_attach(s, values, values_declare(s, values, at, NO_ROW, 0), before);
    Object tensor = at->tensor;
    return METHOD(s, "_first_read", values, tensor, tensor, at->memory, at->storage, at->layout, at->offset, as_bool(measure));
}

Object values_read(Scope *s, Object values, Object tensor, bool measure) {
    Location at;
    if (!values_locate(s, values, tensor, &at)) return DEFINITION(s, "read", values, tensor, as_bool(measure));
    Object value = find(s, GET(s, at.storage, "values"), at.geometry);
    if (!value) return first_read(s, values, &at, measure);
    if (!measure || GET_TRUTH(s, value, "measured")) return value;
    return values_attach(s, values, value, values_measure(s, values, &at));
}

Object values_written(Scope *s, Object values, Object tensor) {
    Location at;
    if (!values_locate(s, values, tensor, &at)) return DEFINITION(s, "written", values, tensor);
    return declare_write(s, values, &at, 0);
}

static Object view(Scope *s, Object values, const Location *at, Object operator, Object base, Object source) {
    Object value = find(s, GET(s, at->storage, "values"), at->geometry), whole = GET(s, source, "layout");
    if (value) return value;
    bool same_size = GET_INTEGER(s, at->layout, "numel") == GET_INTEGER(s, whole, "numel") &&
                     GET(s, at->layout, "dtype") == GET(s, whole, "dtype");
    if (!(GET_TRUTH(s, operator, "keeps_elements") && same_size) || GET_INTEGER(s, at->storage, "flags") & ~VALUE_OUTSIDE)
        return values_declare(s, values, at, NO_ROW, 0);
    if (!GET_TRUTH(s, source, "measured"))
        return METHOD(s, "_view", values, at->storage, at->layout, at->offset, operator, base, source);
    int reordered = GET_TRUTH(s, operator, "reorders") ? VALUE_REORDERED : GET_INTEGER(s, source, "flags") & VALUE_REORDERED;
    Object like = GET(s, source, "like");
    value = values_declare(s, values, at, (int32_t)integer(s, like), reordered);
    SET(s, value, "like", like);
    SET(s, value, "measured", Py_True);
    Object measurement = GET(s, source, "measurement");
    SET(s, value, "measurement", measurement);
    if (measurement == Py_None) METHOD(s, "share", GET(s, values, "_backlog"), value);
    return value;
}

Object values_returned(Scope *s, Object values, Object tensor, Object operator, Object tensors, Object inputs, bool *is_made) {
    Location at;
    if (!values_locate(s, values, tensor, &at)) {
        Object pair = DEFINITION(s, "returned", values, tensor, operator, tensors, inputs);
        *is_made = truth(s, item(s, pair, 1));
        return item(s, pair, 0);
    }
    *is_made = false;
    for (Py_ssize_t place = 0; place < length(s, inputs); place++) {
        Object source = item(s, inputs, place);
        if (CALL(s, GET(s, source, "storage")) == at.storage) return view(s, values, &at, operator, item(s, tensors, place), source);
    }
    *is_made = true;
    return declare_write(s, values, &at, GET_TRUTH(s, operator, "allocates") ? VALUE_UNWRITTEN : 0);
}
