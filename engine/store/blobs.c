#include "engine/store/blobs.h"

#include "base/file.h"
#include "base/secret.h"
#include "base/text.h"
#include "engine/store/internal.h"

#include <dirent.h>
#include <unistd.h>

static bool blob_path(const struct store *store, const char *file, char out[PATH_MAX], struct error *err)
{
    return file_path(out, err, "%s/" BLOBS_FOLDER "/%s", store->directory, file);
}

bool blobs_prepare(struct store *store, const struct buffer *content, struct blob *out, struct error *err)
{
    *out = (struct blob){*content, .size = (int64_t)content->size, .checksum = database_checksum(content)};
    if (content->size <= BLOB_MAX_IN_DATABASE)
        return true;
    char path[PATH_MAX];
    out->bytes.size = 0;
    text_copy(out->file, sizeof out->file, secret_hex(16).text);
    return blob_path(store, out->file, path, err) && file_write_bytes(path, content->data, content->size, 0600, err);
}

void blobs_discard(struct store *store, const struct blob *blob)
{
    if (!blob->file[0])
        return;
    char path[PATH_MAX];
    struct error ignored; /* the file then stays until the next start */
    database_begin(store->database, SURVIVES_CRASH, &ignored);
    bool in_doubt = database_is_in_doubt(store->database); /* the row may yet turn up */
    if (database_end(store->database) && !in_doubt && blob_path(store, blob->file, path, &ignored))
        (void)unlink(path);
}

bool blobs_complete(struct store *store, struct blob *blob, bool *intact, struct error *err)
{
    char path[PATH_MAX];
    bool ok = !blob->file[0] || (blob_path(store, blob->file, path, err) && file_read(path, &blob->bytes, err)) ||
              err->kind == ERROR_NOT_FOUND;
    *intact = ok && blob->checksum == database_checksum(&blob->bytes);
    return ok;
}

void blobs_remove_orphans(struct store *store)
{
    char path[PATH_MAX];
    struct error ignored;
    DIR *folder = blob_path(store, "", path, &ignored) ? opendir(path) : NULL;
    if (!folder)
        return;
    database_begin(store->database, SURVIVES_CRASH, &ignored);
    for (struct dirent *file; (file = readdir(folder));) {
        database_query(store->database,
                       "SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM requests WHERE file_name = ?1)"
                       " AND NOT EXISTS (SELECT 1 FROM results WHERE file_name = ?1)",
                       VALUES(TEXT(file->d_name)));
        if (file->d_name[0] != '.' && database_next(store->database))
            (void)unlinkat(dirfd(folder), file->d_name, 0);
    }
    (void)database_end(store->database);
    closedir(folder);
}
