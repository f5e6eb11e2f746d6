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

/* Returns an object whose keys are the files that a folder's index names. The caller releases it with json_decref. */
json_t *safetensors_list_shards(const char *directory, struct error *err);

/* Returns the number of tensors in all the files. */
size_t safetensors_count(const struct safetensors *files);
bool safetensors_has(const struct safetensors *files, const char *name);

/* Sets `out` to a row-major view of a tensor, which is valid until the files are closed. Fails unless the tensor is
 * [outputs][inputs]. For a vector, pass 0 as `outputs`, and it comes as one row. With more than two dimensions, all but
 * the last count as rows. */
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
