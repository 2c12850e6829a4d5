/* The parts of DLPack's C exchange API, major version 1, that describe a tensor without making Python objects. */
#ifndef NANANALYZE_DLPACK_H
#define NANANALYZE_DLPACK_H

#include <stdint.h>

#define DLPACK_CAPSULE "dlpack_exchange_api"

enum { DLPACK_MAJOR_VERSION = 1 };

typedef struct {
    void *data;
    int32_t device_type, device_index, ndim;
    uint32_t dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Description;

/* Returns 0, or sets a Python error. */
typedef int (*Describe)(void *tensor, Description *description);

typedef struct {
    uint32_t major_version, minor_version;
    void *older_version, *allocate, *export_tensor, *import_tensor;
    Describe describe; /* may be NULL */
} Exchange;

#endif
