#include "base/file.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

bool file_path(char out[PATH_MAX], struct error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(out, PATH_MAX, format, arguments);
    va_end(arguments);
    return (length >= 0 && length < PATH_MAX) || fail(err, ERROR_USER, "the path %.80s... is too long", out);
}

bool file_exists(const char *path)
{
    return access(path, F_OK) == 0;
}

bool file_make_directory(const char *path, mode_t mode, struct error *err)
{
    char parent[PATH_MAX];
    if (!file_path(parent, err, "%s", path))
        return false;
    for (char *slash = strchr(parent, '/'); slash && slash[1]; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        (void)mkdir(parent, 0777); /* a failure that matters makes the last mkdir fail too */
        *slash = '/';
    }
    return mkdir(path, mode) == 0 || errno == EEXIST || fail_errno(err, "cannot create the directory %s", path);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    (void)status, (void)kind, (void)position;
    (void)remove(path);
    return 0;
}

void file_remove_tree(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

int file_lock(const char *path, double seconds, struct error *err)
{
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) {
        error_set_errno(err, "cannot write %s", path);
        return -1;
    }
    for (double start = clock_now(); flock(descriptor, LOCK_EX | LOCK_NB) != 0; clock_sleep(0.02)) {
        if (errno != EWOULDBLOCK)
            error_set_errno(err, "cannot lock %s", path);
        else if (clock_now() - start >= seconds)
            error_set(err, ERROR_USER, "another process holds %s", path);
        else
            continue;
        close(descriptor);
        return -1;
    }
    return descriptor;
}

static bool fail_to_read(const char *path, struct error *err)
{
    bool missing = errno == ENOENT;
    error_set_errno(err, "cannot read %s", path);
    if (missing)
        err->kind = ERROR_NOT_FOUND;
    return false;
}

bool file_read(const char *path, struct buffer *out, struct error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail_to_read(path, err);
    char chunk[64 * KIB];
    bool ok = true;
    for (size_t size; ok && (size = fread(chunk, 1, sizeof chunk, file)) > 0;)
        ok = buffer_append(out, chunk, size, err);
    ok = ok && (!ferror(file) || fail_to_read(path, err)) && buffer_terminate(out, err);
    fclose(file);
    return ok;
}

bool file_map(const char *path, struct mapping *out, struct error *err)
{
    *out = (struct mapping){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_to_read(path, err);
    struct stat status;
    bool ok = fstat(descriptor, &status) == 0 || fail_to_read(path, err);
    if (ok && status.st_size > 0) {
        void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
        ok = data != MAP_FAILED || fail_to_read(path, err);
        if (ok)
            *out = (struct mapping){data, (size_t)status.st_size};
    }
    close(descriptor);
    return ok;
}

void file_unmap(struct mapping *mapping)
{
    if (mapping->data)
        munmap((void *)mapping->data, mapping->size);
    *mapping = (struct mapping){0};
}

bool atomic_file_open(struct atomic_file *file, const char *path, mode_t mode, struct error *err)
{
    if (!file_path(file->path, err, "%s", path) || !file_path(file->temporary, err, "%s.draft", path))
        return false;
    (void)unlink(file->temporary); /* a draft left by a crash may have another mode */
    file->descriptor = open(file->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    return file->descriptor >= 0 || fail_errno(err, "cannot create %s", path);
}

bool atomic_file_write(struct atomic_file *file, const void *data, size_t size, struct error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t written = write(file->descriptor, (const char *)data + done, size - done);
        if (written < 0 && errno != EINTR)
            return fail_errno(err, "cannot write %s", file->path);
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

bool file_sync_directory_of(const char *path, struct error *err)
{
    char copy[PATH_MAX];
    text_copy(copy, sizeof copy, path);
    int descriptor = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* EINVAL means that the file system cannot sync directories. */
    bool ok = (descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL)) ||
              fail_errno(err, "cannot sync the directory of %s", path);
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

bool atomic_file_commit(struct atomic_file *file, struct error *err)
{
    bool ok = fsync(file->descriptor) == 0 || fail_errno(err, "cannot sync %s", file->path);
    if (close(file->descriptor) != 0 && ok)
        ok = fail_errno(err, "cannot write %s", file->path);
    ok = ok && (rename(file->temporary, file->path) == 0 || fail_errno(err, "cannot rename %s", file->temporary));
    if (!ok)
        (void)unlink(file->temporary);
    return ok && file_sync_directory_of(file->path, err);
}

void atomic_file_discard(struct atomic_file *file)
{
    close(file->descriptor);
    (void)unlink(file->temporary);
}

bool file_write_bytes(const char *path, const void *data, size_t size, mode_t mode, struct error *err)
{
    struct atomic_file file;
    if (!atomic_file_open(&file, path, mode, err))
        return false;
    if (atomic_file_write(&file, data, size, err))
        return atomic_file_commit(&file, err);
    atomic_file_discard(&file);
    return false;
}

bool file_write(const char *path, const char *text, mode_t mode, struct error *err)
{
    return file_write_bytes(path, text, strlen(text), mode, err);
}
