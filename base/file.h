/* Files that appear whole or not at all, and the few other things that we ask of the file system. */
#pragma once

#include "base/buffer.h"

#include <limits.h>
#include <sys/types.h>

bool file_path(char out[PATH_MAX], struct error *err, const char *format, ...) PRINTF_LIKE(3, 4);
bool file_exists(const char *path);

/* Like mkdir -p. `mode` is for the last directory. */
bool file_make_directory(const char *path, mode_t mode, struct error *err);

/* Like rm -rf. */
void file_remove_tree(const char *path);

/* Takes the lock that `path` stands for, and returns the descriptor to close when done, or -1. Waits up to `seconds`
 * for another holder, and then fails with ERROR_USER. */
int file_lock(const char *path, double seconds, struct error *err);

/* Appends a small file to `out`, with a terminator that is not counted in the size. */
bool file_read(const char *path, struct buffer *out, struct error *err);

struct mapping {
    const uint8_t *data; /* NULL for an empty file */
    size_t size;
};

bool file_map(const char *path, struct mapping *out, struct error *err);
void file_unmap(struct mapping *mapping);

/* A file being written under a temporary name. Commit syncs it, renames it, and syncs its directory, in that order. */
struct atomic_file {
    int descriptor;
    char path[PATH_MAX], temporary[PATH_MAX];
};

bool atomic_file_open(struct atomic_file *file, const char *path, mode_t mode, struct error *err);
bool atomic_file_write(struct atomic_file *file, const void *data, size_t size, struct error *err);

/* Either of these ends the draft, also when it fails. */
bool atomic_file_commit(struct atomic_file *file, struct error *err);
void atomic_file_discard(struct atomic_file *file);

/* Replaces a file with `text`, through a draft. */
bool file_write(const char *path, const char *text, mode_t mode, struct error *err);
