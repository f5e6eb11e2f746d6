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

struct safetensors *safetensors_open(const char *directory, struct error *err);
struct safetensors *safetensors_open_file(const char *path, struct error *err);
void safetensors_close(struct safetensors *files);

/* The shards that a folder's index names, as the keys of an object for json_decref. */
json_t *safetensors_list_shards(const char *directory, struct error *err);

size_t safetensors_count(const struct safetensors *files);
bool safetensors_has(const struct safetensors *files, const char *name);

/* A row-major view of a tensor that must have the given shape. A vector has `outputs` 0, and comes as one row.
 * With more than two dimensions, all but the last count as rows. */
bool safetensors_find(const struct safetensors *files, const char *name, int outputs, int inputs, struct matrix *out,
                      struct error *err);

/* Changes whenever one of the files is replaced or written to. */
uint64_t safetensors_version(const struct safetensors *files);
