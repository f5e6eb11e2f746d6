/* The load plan lists the regions of the model's tensors that a rank needs, and where each goes in its packed
 * weights. */
#pragma once

#include "base/buffer.h"
#include "model/files/safetensors.h"
#include "model/files/weights.h"

/* One tensor to load: where it comes from, where it goes in the packed weights, and the field that will point at it. */
struct planned_tensor {
    struct matrix source; /* the region that this rank needs; it has no data if the weights are random */
    struct random_matrix random;
    size_t stride, offset, size; /* elements between the source's rows; its range of the packed weights, in bytes */
    bool is_vector;              /* it is stored as plain fp32, and not in the device's layout */
    bool contiguous;             /* it starts where the previous tensor ends, without alignment */
    float addend;                /* added to each element of a vector */
    struct matrix *matrix;       /* the field to set; NULL for a vector, and for an expert after the first */
    const float **vector;        /* the field to set for a vector */
};

struct load_plan {
    /* The caller sets these three. */
    const struct safetensors *files; /* NULL for random weights */
    const struct weights_source *source;
    struct device *device;

    const char *prefix;    /* of the names of the text model's tensors */
    struct buffer tensors; /* of struct planned_tensor, in the order of the packed weights */
    struct buffer vectors; /* the vectors' tensors, which are appended to `tensors` after all the matrices */
    size_t size;
    uint64_t fingerprint, key; /* hashes: of the model (see struct weights), and of the shard's layout */
};

/* Returns the element at a row and a column of the tensor's source, without the addend. */
float load_plan_read_element(const struct planned_tensor *tensor, size_t row, size_t column);

/* Makes the plan, whose tensors point at fields of `weights`. The caller must free the plan even if this fails. */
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
