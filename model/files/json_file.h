/* The JSON files of a model's folder. */
#pragma once

#include "base/error.h"
#include "base/json.h"

/* The object in DIRECTORY/NAME, for json_decref. A file that is not there fails with ERROR_NOT_FOUND. */
json_t *json_file_read(const char *directory, const char *name, struct error *err);

/* Fails, with the way out, if `data` is a Git LFS pointer that stands in for the file at `path`. */
bool reject_lfs_pointer(const char *path, const void *data, size_t size, struct error *err);

#define JSON_MAX_SIZE (1 << 24)

/* A fallback of 0 makes the key required. */
bool json_read_size(const json_t *json, const char *key, int fallback, int *out, struct error *err);
bool json_read_positive(const json_t *json, const char *key, double fallback, double *out, struct error *err);

/* False if it is absent. */
bool json_read_flag(const json_t *json, const char *key, bool *out, struct error *err);

/* `older_key` may be NULL. */
const char *json_text_member(const json_t *json, const char *key, const char *older_key);
