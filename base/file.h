/* File system helpers: paths, directories, locks, reading, mapping, and files that are replaced atomically. */
#pragma once

#include "base/buffer.h"

#include <limits.h>
#include <sys/types.h>

/* Formats a path into `out`, and fails with ERROR_USER if it is too long. */
bool file_path(char out[PATH_MAX], struct error *err, const char *format, ...) PRINTF_LIKE(3, 4);
bool file_exists(const char *path);

/* Creates a directory and its parents, like mkdir -p. `mode` applies only to the last directory. */
bool file_make_directory(const char *path, mode_t mode, struct error *err);

/* Removes a file or a directory tree, like rm -rf, and ignores errors. */
void file_remove_tree(const char *path);

/* Takes an exclusive flock on `path`, which it creates if needed. Returns a descriptor that the caller closes to
 * unlock, or -1 with an error. If another process holds the lock, it waits up to `seconds` and then fails with
 * ERROR_USER. */
int file_lock(const char *path, double seconds, struct error *err);

/* Appends a file's content to `out`, followed by a NUL that is not counted in the size. A missing file gives
 * ERROR_NOT_FOUND. */
bool file_read(const char *path, struct buffer *out, struct error *err);

struct mapping {
    const uint8_t *data; /* NULL for an empty file */
    size_t size;
};

/* Maps a whole file read-only. A missing file gives ERROR_NOT_FOUND. */
bool file_map(const char *path, struct mapping *out, struct error *err);
void file_unmap(struct mapping *mapping);

/* Syncs the directory that holds `path`, so that creating, renaming or removing that file survives a power loss. */
bool file_sync_directory_of(const char *path, struct error *err);

/* A file that appears whole or not at all, even after a crash. It is written as PATH.draft. A commit syncs the file,
 * renames it to PATH, and syncs the directory, in that order. */
struct atomic_file {
    int descriptor;
    char path[PATH_MAX], temporary[PATH_MAX];
};

bool atomic_file_open(struct atomic_file *file, const char *path, mode_t mode, struct error *err);
bool atomic_file_write(struct atomic_file *file, const void *data, size_t size, struct error *err);

/* An opened file must be passed to exactly one of these, which closes it even on failure. */
bool atomic_file_commit(struct atomic_file *file, struct error *err);
void atomic_file_discard(struct atomic_file *file);

/* These create or replace a file atomically. */
bool file_write_bytes(const char *path, const void *data, size_t size, mode_t mode, struct error *err);
bool file_write(const char *path, const char *text, mode_t mode, struct error *err);
