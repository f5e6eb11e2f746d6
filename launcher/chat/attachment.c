#include "launcher/chat/attachment.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "image/image.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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

/* The server checks it too, but its error could not name the file, and would come only with the message. */
static bool check_image(struct mapping file, struct error *err)
{
    struct image_file image = {.bytes = file.data, .size = file.size};
    if (file.size > MAX_FILE_SIZE)
        return fail(err, ERROR_USER, "the image is larger than %s", text_size(MAX_FILE_SIZE).text);
    return image_format_detect(&image, err) && image_check(image, err);
}

static bool map_file(const char *path, struct mapping *out, struct error *err)
{
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return fail(err, ERROR_USER, "%s is not a regular file", path);
    return file_map(path, out, err);
}

json_t *attachment_read(const char *path, struct error *err)
{
    const char *home = text_starts_with(path, "~/") ? getenv("HOME") : NULL;
    char whole[PATH_MAX];
    struct mapping file;
    if (!file_path(whole, err, "%s%s", home ? home : "", path + (home != NULL)) || !map_file(whole, &file, err)) {
        err->kind = ERROR_USER;
        return NULL;
    }
    json_t *part = check_image(file, err) || fail_within(err, "%s", whole) ? make_part(file, err) : NULL;
    file_unmap(&file);
    return part;
}
