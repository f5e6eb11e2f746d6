#include "base/tar.h"

#include "base/memory.h"

#include <archive.h>
#include <archive_entry.h>
#include <stdlib.h>
#include <time.h>

#define TAR_BLOCK ((size_t)512)

struct tar {
    struct stream stream;
    struct archive *archive;
    struct buffer *out, chunk; /* where libarchive's output goes during more_tar; bytes just read from a file */
    int count, files_begun;
    size_t left; /* bytes of the current file that have not been read yet */
    struct {
        const char *name;
        struct stream *stream;
    } files[];
};

static la_ssize_t write_callback(struct archive *archive, void *context, const void *data, size_t size)
{
    (void)archive;
    struct tar *tar = context;
    struct error ignored;
    return tar->out && buffer_append(tar->out, data, size, &ignored) ? (la_ssize_t)size : -1;
}

static bool begin_file(struct tar *tar)
{
    struct archive_entry *entry = archive_entry_new();
    if (!entry)
        return false;
    tar->left = tar->files[tar->files_begun].stream->size;
    archive_entry_set_pathname(entry, tar->files[tar->files_begun++].name);
    archive_entry_set_mode(entry, AE_IFREG | 0644);
    archive_entry_set_size(entry, (la_int64_t)tar->left);
    archive_entry_set_mtime(entry, time(NULL), 0);
    bool ok = archive_write_header(tar->archive, entry) == ARCHIVE_OK;
    archive_entry_free(entry);
    return ok;
}

/* Each call appends one thing: more of the current file, the next file's header, or the end of the archive. */
static bool more_tar(struct stream *stream, struct buffer *out, struct error *err)
{
    struct tar *tar = (struct tar *)stream;
    tar->chunk.size = 0;
    if (tar->left > 0 &&
        !tar->files[tar->files_begun - 1].stream->more(tar->files[tar->files_begun - 1].stream, &tar->chunk, err))
        return false;
    tar->out = out;
    bool ok = tar->left > 0                   ? archive_write_data(tar->archive, tar->chunk.data, tar->chunk.size) >= 0
              : tar->files_begun < tar->count ? begin_file(tar)
                                              : archive_write_close(tar->archive) == ARCHIVE_OK;
    tar->left -= tar->chunk.size;
    tar->out = NULL;
    return ok || fail(err, ERROR_SERVER, "out of memory: cannot make the archive");
}

static void destroy_tar(struct stream *stream)
{
    struct tar *tar = (struct tar *)stream;
    archive_write_free(tar->archive);
    for (int i = 0; i < tar->count; i++)
        stream_destroy(tar->files[i].stream);
    buffer_free(&tar->chunk);
    free(tar);
}

struct stream *tar_stream(const char *const *names, struct stream **files, int count, struct error *err)
{
    struct tar *tar = memory_new(1, sizeof *tar + (size_t)count * sizeof tar->files[0], err);
    bool ok = tar != NULL;
    for (int i = 0; i < count; i++)
        ok = ok && files[i];
    for (int i = 0; i < count && !ok; i++)
        stream_destroy(files[i]);
    if (!ok) {
        free(tar);
        return NULL;
    }
    *tar = (struct tar){{2 * TAR_BLOCK, more_tar, destroy_tar}, archive_write_new(), .count = count};
    for (int i = 0; i < count; i++) {
        tar->files[i].name = names[i];
        tar->files[i].stream = files[i];
        tar->stream.size += TAR_BLOCK + ROUND_UP(files[i]->size, TAR_BLOCK);
    }
    if (tar->archive && archive_write_set_format_gnutar(tar->archive) == ARCHIVE_OK &&
        archive_write_set_bytes_per_block(tar->archive, 0) == ARCHIVE_OK &&
        archive_write_open(tar->archive, tar, NULL, write_callback, NULL) == ARCHIVE_OK)
        return &tar->stream;
    error_set(err, ERROR_SERVER, "out of memory: cannot make the archive");
    destroy_tar(&tar->stream);
    return NULL;
}
