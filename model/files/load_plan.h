/* Which parts of which of the model's tensors a rank needs, and where each goes in its packed file. */
#pragma once

#include "base/buffer.h"
#include "model/files/safetensors.h"
#include "model/files/weights.h"

/* One tensor's way to the packed file, and to the field that will point at it. */
struct planned_tensor {
    struct matrix source; /* already cut to the slice; random weights have no data */
    struct random_matrix random;
    size_t stride, offset, size;
    bool is_vector;
    bool contiguous;       /* it starts where the entry before it ends, aligned or not */
    float addend;          /* to be added to a vector's items */
    struct matrix *matrix; /* NULL for a vector, and for an expert after the first */
    const float **vector;
};

struct load_plan {
    /* Given. */
    const struct safetensors *files; /* NULL for random weights */
    const struct weights_source *source;
    struct device *device;

    const char *prefix;    /* of the text model's tensors */
    struct buffer tensors; /* in the order of the file */
    struct buffer vectors; /* their entries, until all the matrices have been listed */
    size_t size;
    uint64_t fingerprint, key; /* of the model, and of the slice */
};

/* The stored item at a row and a column of the entry's source. */
float load_plan_read_element(const struct planned_tensor *tensor, size_t row, size_t column);

/* The entries point into `weights`. The caller frees the listing in any case. */
bool load_plan_make(struct load_plan *plan, struct weights *weights, struct error *err);
void load_plan_free(struct load_plan *plan);

static inline const struct planned_tensor *load_plan_begin(const struct load_plan *plan)
{
    return (const struct planned_tensor *)plan->tensors.data;
}

static inline const struct planned_tensor *load_plan_end(const struct load_plan *plan)
{
    return load_plan_begin(plan) + plan->tensors.size / sizeof(struct planned_tensor);
}
