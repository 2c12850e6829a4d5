/* The rows and flags of recorder/tracefile/schema.py that are written from C. */
#ifndef NANANALYZE_ROWS_H
#define NANANALYZE_ROWS_H

#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "rows are little-endian"
#endif

enum { NO_ROW = -1, NO_TEXT = 0 };
enum { PHASE_BACKWARD = 1, PHASE_OPTIMIZER = 2 };
enum { OP_GRAD_ENABLED = 1, OP_EXPECTED = 2, OP_ACCUMULATES = 8 };
enum { OPERAND_READ = 1, OPERAND_WRITTEN = 2, OPERAND_REQUIRES_GRAD = 4 };
enum { VALUE_OUTSIDE = 1, VALUE_UNWRITTEN = 2, VALUE_REORDERED = 4 };
enum { ROLE_ROOT = 0, ROLE_PARAMETER = 2, ROLE_STATE = 4 };
enum { MARK_REQUIRES_GRAD = 1, MARK_NOT_LEAF = 2 };

typedef struct __attribute__((packed)) {
    uint32_t operator, arguments, stack, module;
    int32_t node;
    uint32_t inputs, outputs, scalars;
    uint8_t phase, flags;
} OpRow;

typedef struct __attribute__((packed)) {
    int32_t value;
    uint8_t flags;
} OperandRow;

typedef struct __attribute__((packed)) {
    int64_t storage;
    uint32_t version, layout;
    int64_t offset;
    int32_t like;
    uint32_t name;
    uint8_t flags;
} ValueRow;

typedef struct __attribute__((packed)) {
    int32_t node;
    uint8_t emitted;
    uint32_t slot;
    int32_t value;
} GradientRow;

typedef struct __attribute__((packed)) {
    int32_t position;
    uint8_t role;
    uint32_t name;
    int32_t value;
    uint32_t optimizer;
    uint8_t flags;
} MarkRow;

#endif
