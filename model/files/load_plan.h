/* The load plan lists the regions of the model's tensors that a rank needs, and where each goes in its packed
 * weights. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "model/family.h"
#include "model/files/stored_matrix.h"
#include "model/files/weights.h"

/* One tensor to load: where it comes from, where it goes in the packed weights, and the field that will point at it. */
struct planned_tensor {
    struct matrix shape;         /* as it will be in memory, without data */
    struct matrix_source source; /* the region that this rank needs; it has no data if the weights are random */
    struct random_matrix random;
    size_t offset, size;   /* its range of the packed weights, in bytes */
    bool is_vector;        /* it is stored as plain fp32, and not in the device's layout */
    bool is_convolution;   /* a vector of two dimensions, as the taps of a convolution are */
    bool contiguous;       /* it starts where the previous tensor ends, without alignment */
    float addend;          /* added to each element of a vector */
    struct matrix *matrix; /* the field to set; NULL for a vector, and for an expert after the first */
    const float **vector;  /* the field to set for a vector; NULL for an expert's bias after the first */
};

struct load_plan {
    /* The caller sets these four, or for load_plan_list_model only the first two. */
    const struct safetensors *files; /* NULL for random weights */
    const struct model_config *config;
    const struct shard *shard;
    struct device *device;

    struct family_prefixes prefixes; /* those that the files use */
    struct buffer tensors;           /* of struct planned_tensor */
    size_t size;                     /* of the packed weights */
    uint64_t key;                    /* a hash of the shard's layout */
    struct arena arena;
};

/* Sets the source to the whole tensor of that name, or to one expert's part. Random weights are seeded by the name. */
bool load_plan_find(const struct load_plan *plan, const char *name, struct stored_shape shape, int expert,
                    struct distribution distribution, struct planned_tensor *tensor, struct error *err);

/* Lists one part of the tensor's source. Unless the tensor's shape already has a quantization, a quantized source is
 * widened, to the type of the activations. */
bool load_plan_add(struct load_plan *plan, struct planned_tensor tensor, const struct matrix_shard *part,
                   struct error *err);

/* Returns the element at a row and a column of the tensor's source, widened and without the addend. Of random weights,
 * it returns what they are without quantization. */
float load_plan_read_element(const struct planned_tensor *tensor, size_t row, size_t column);

/* Writes the tensor's `size` bytes of the packed weights. */
void load_plan_pack(const struct load_plan *plan, const struct planned_tensor *tensor, void *to);

/* Makes the plan. Its tensors are in the order of the packed weights, and point at fields of `weights`. */
bool load_plan_make(struct load_plan *plan, struct weights *weights, struct error *err);

/* Lists the tensors of the whole text model, without sizes and offsets. The order depends on the config alone. */
bool load_plan_list_model(struct load_plan *plan, struct error *err);

/* Adds the parts of the tables of n-grams (ngram_table.h), layer by layer, without sizes and offsets. The whole model's
 * list ends with them, but they are no part of the packed weights. The plan needs no device. */
bool load_plan_list_ngram_tables(struct load_plan *plan, struct error *err);

/* Fails, naming it, if the model needs a tensor that is neither in the index of a folder's weights nor in the files. It
 * needs no weight file, and succeeds if there is no index. */
bool load_plan_check_index(const char *directory, const struct model_config *config, struct error *err);

/* The caller must free a plan even if making or listing it has failed. */
void load_plan_free(struct load_plan *plan);

static inline const struct planned_tensor *load_plan_begin(const struct load_plan *plan)
{
    return (const struct planned_tensor *)plan->tensors.data;
}

static inline const struct planned_tensor *load_plan_end(const struct load_plan *plan)
{
    return load_plan_begin(plan) + plan->tensors.size / sizeof(struct planned_tensor);
}
