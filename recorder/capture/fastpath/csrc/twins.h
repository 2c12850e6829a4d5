/* Each function here is the twin of the Python function that it names, which defines what it must do. */
#ifndef NANANALYZE_TWINS_H
#define NANANALYZE_TWINS_H

#include "../../../stats/csrc/capsule.h"
#include "dlpack.h"
#include "rows.h"
#include "scope.h"

/* What twins.py hands over, under these names. */
#define BOUND_OBJECTS(X)                                                                                        \
    X(Call) X(Value) X(Storage) X(Measurement) X(ForwardOp) X(OutOfMemoryError)                                 \
    X(partial) X(frames_from) X(run_with_keys) X(ops_per_flush) X(weight)                                       \
    X(split) X(own_keys) X(tensor_key) X(float_key) X(true_key) X(false_key)                                    \
    X(growth_never) X(growth_product) X(growth_quotient)                                                        \
    X(node_counter) X(current_node) X(current_fake_mode) X(fake) X(is_grad_enabled)                             \
    X(set_grad_enabled) X(DisableTorchFunction) X(DisableTorchDispatch)                                         \
    X(Tensor) X(Parameter) X(dtype) X(shape) X(is_cpu) X(is_leaf) X(requires_grad) X(is_neg) X(stride) X(device) \
    X(storage_offset) X(untyped_storage) X(data_ptr) X(nbytes) X(exchange) X(numel) X(is_contiguous) X(float32)

#define DECLARE(name) Object name;
extern struct Bound {
    BOUND_OBJECTS(DECLARE)
    stats_measure_function measure;
    Describe describe; /* NULL with a torch that lacks it */
} bound;
#undef DECLARE

/* The items of a `Measurement`. */
enum { MEASURED_PACKED, MEASURED_KINDS, MEASURED_PEAK, MEASURED_FLOOR };

static inline Object as_bool(bool answer) { return answer ? Py_True : Py_False; }

static inline bool is_exactly(Object object, Object type) { return object && (Object)Py_TYPE(object) == type; }

static inline bool is_plain(Object object) { return is_exactly(object, bound.Tensor) || is_exactly(object, bound.Parameter); }

static inline bool requires_grad(Scope *s, Object tensor) {
    return is_plain(tensor) ? truth(s, get_described(s, tensor, bound.requires_grad)) : GET_TRUTH(s, tensor, "requires_grad");
}

static inline Object new_named_tuple(Scope *s, Object type, Object fields) {
    Object arguments = TUPLE(s, fields);
    return s->failed ? NULL : own(s, PyTuple_Type.tp_new((PyTypeObject *)type, arguments, NULL));
}

Object split(Scope *s, Object arguments, Object tensors, Object scalars);

Object sites_site_of(Scope *s, Object sites, Object caller);
Object outer_frame(Scope *s, Object frame, int64_t depth); /* None beyond the outermost */

/* What `Values._locate` returns. */
typedef struct {
    Object tensor, memory, storage, layout, offset;
    Object geometry; /* the key of its value in the storage */
} Location;

/* False, with nothing changed, for all but a plain tensor that the C kernel or a device's batch can read. */
bool values_locate(Scope *s, Object values, Object tensor, Location *at);
Object values_declare(Scope *s, Object values, const Location *at, int32_t like, int flags);
Object values_attach(Scope *s, Object values, Object value, Object measurement);
Object values_measure(Scope *s, Object values, const Location *at);
Object values_read(Scope *s, Object values, Object tensor, bool measure);
Object values_written(Scope *s, Object values, Object tensor);
Object values_returned(Scope *s, Object values, Object tensor, Object operator, Object tensors, Object inputs, bool *is_made);
bool value_is_non_finite(Scope *s, Object value);

Object observer_handle(Scope *s, Object observer, Object func, Object args, Object kwargs);
Object writer_new_call(Scope *s, Object operator, Object args, Object kwargs); /* NULL for an unusual one */
void writer_begin(Scope *s, Object writer, Object call);
void writer_finish(Scope *s, Object writer, Object call, Object result);
Object writer_write_row(Scope *s, Object writer, Object call, const void *output_rows, size_t size, int flags);

Object gate_run_unobserved(Scope *s, Object gate, Object action, Object args);
Object evidence_copy_originals(Scope *s, Object evidence, Object call);
bool trails_concerns(Scope *s, Object trails, Object call);
Object marks_add(Scope *s, Object marks, Object role, Object name, Object tensor, int flags, int64_t optimizer);
Object autograd_add_gradients(Scope *s, Object autograd, Object index, Object received, Object emitted);

Object measuring_cpu_norms(Object module, Object tensors);
Object tables_still_hold(Object module, Object arguments);

#endif
