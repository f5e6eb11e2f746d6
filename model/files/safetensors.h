/* A model's weights as Hugging Face stores them: model.safetensors, or shards listed in an index.
 *
 * A file is a 64-bit length, that much JSON naming each tensor's dtype, shape and byte range, and the bytes. Files are
 * mapped, so only what is touched is read. */
#pragma once

#include "kernels/device.h"

#include <jansson.h>

#define SAFETENSORS_SINGLE "model.safetensors"
#define SAFETENSORS_INDEX "model.safetensors.index.json"

struct safetensors;

/* These open the weights in a model's folder, and a single file. They return NULL on failure. */
struct safetensors *safetensors_open(const char *directory, struct error *err);
struct safetensors *safetensors_open_file(const char *path, struct error *err);
void safetensors_close(struct safetensors *files);

/* Opens only a folder's index, which says what tensors there are. They are then found without data, whatever type and
 * shape is asked for. Fails with ERROR_NOT_FOUND if the folder's weights have no index. */
struct safetensors *safetensors_open_index(const char *directory, struct error *err);

/* Returns an object whose keys are the files that a folder's index names. The caller releases it with json_decref. */
json_t *safetensors_list_shards(const char *directory, struct error *err);

/* Returns the number of tensors in all the files, without the empty ones that some exporters write as placeholders. */
size_t safetensors_count(const struct safetensors *files);
bool safetensors_has(const struct safetensors *files, const char *name);

/* Returns the file that has a tensor, or else the first, for messages. */
const char *safetensors_path(const struct safetensors *files, const char *name);

/* Returns the name of the tensor whose data has this address. */
const char *safetensors_name_at(const struct safetensors *files, const void *address);

/* The first three equal the dtypes. */
enum stored_type {
    STORED_F32,
    STORED_BF16,
    STORED_F16,
    STORED_E4M3,
    STORED_E8M0,
    STORED_U8,
    STORED_I32,
    STORED_I64,
    STORED_OTHER,
};

/* Returns STORED_OTHER for a tensor whose type is not known. */
enum stored_type safetensors_type(const struct safetensors *files, const char *name);

/* The types that a tensor may have: a mask of the bits 1 << type, and its description. */
struct stored_types {
    int mask;
    const char *description;
};

#define STORED_FLOATS \
    ((struct stored_types){1 << STORED_F32 | 1 << STORED_BF16 | 1 << STORED_F16, "bf16, fp16 or fp32"})

struct stored_tensor {
    /* The caller sets the shape. `rows` is 0 for one dimension, and otherwise the product of all before the columns.
     * `depth` is one more dimension after the columns, or 0. */
    size_t rows, columns, depth;

    enum stored_type type;
    const uint8_t *data; /* valid until the files are closed */
    const char *path;
};

/* Fills in the rest of `tensor`. Fails unless the files have it, with that shape and one of the types. */
bool safetensors_read(const struct safetensors *files, const char *name, struct stored_types types,
                      struct stored_tensor *tensor, struct error *err);

/* Does the same for a tensor of floats, and sets `out` to a row-major view of it. A tensor of one dimension, for which
 * `outputs` is 0, comes as one row. */
bool safetensors_find(const struct safetensors *files, const char *name, int outputs, int inputs, struct matrix *out,
                      struct error *err);

/* Returns the version that a folder's files had when they were opened. It is a hash of their inodes, sizes and times,
 * which changes when one is replaced or written to, and is the same on every host of a shared file system. */
uint64_t safetensors_version(const struct safetensors *files);

/* Fails unless the files had this version when they were opened, and still have it. */
bool safetensors_check_version(const struct safetensors *files, uint64_t version, struct error *err);

/* Waits until any further write is sure to change the version, even one that follows the last at once. So what is read
 * after this call may be remembered under the version. */
void safetensors_settle(const struct safetensors *files);
