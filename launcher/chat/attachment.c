#include "launcher/chat/attachment.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define URL_START "data:image;base64,"
#define MAX_FILE_SIZE (48 * MIB) /* in base64, this fills the largest body that the server takes */

static json_t *make_part(struct mapping file, struct error *err)
{
    size_t size = sodium_base64_encoded_len(file.size, sodium_base64_VARIANT_ORIGINAL);
    char *url = memory_new(strlen(URL_START) + size, 1, err);
    if (!url)
        return NULL;
    sodium_bin2base64(stpcpy(url, URL_START), size, file.data, file.size, sodium_base64_VARIANT_ORIGINAL);
    json_t *part = json_pack("{ss s{ss}}", "type", "image_url", "image_url", "url", url);
    free(url);
    if (!part)
        error_set(err, ERROR_SERVER, "out of memory");
    return part;
}

json_t *attachment_read(const char *path, struct error *err)
{
    const char *home = text_starts_with(path, "~/") ? getenv("HOME") : NULL;
    char whole[PATH_MAX];
    struct mapping file;
    if (!file_path(whole, err, "%s%s", home ? home : "", path + (home != NULL)) || !file_map(whole, &file, err)) {
        err->kind = ERROR_USER;
        return NULL;
    }
    json_t *part = NULL;
    if (file.size == 0)
        error_set(err, ERROR_USER, "%s is empty, or is not a regular file", whole);
    else if (file.size > MAX_FILE_SIZE)
        error_set(err, ERROR_USER, "%s is larger than %s", whole, text_size(MAX_FILE_SIZE).text);
    else
        part = make_part(file, err);
    file_unmap(&file);
    return part;
}
