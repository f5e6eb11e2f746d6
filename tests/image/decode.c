/* Runs image/ for the tests, without a server. tests/e2e/support/image_driver.py is the other side.
 *
 * It reads requests from the standard input until that ends, and writes a reply to each. It calls image_decode even if
 * image_check has failed, and ends with status 1 if the two disagree. */
#include "base/memory.h"
#include "image/image.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The file follows this. */
struct request {
    char format[8];
    int32_t height, width; /* zeros keep the image's own size, and -1 asks only for the check */
    uint64_t size;
};

/* The pixels follow this, or else the error's message. */
struct reply {
    int32_t failed, error_kind;
    int32_t height, width;                /* from image_read_size */
    double check_seconds, decode_seconds; /* of processor time */
    uint64_t size;
};

static double processor_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static bool process(struct request request, const uint8_t *bytes, struct reply *reply, uint8_t **pixels,
                    struct error *err)
{
    struct image_file file = {.bytes = bytes, .size = request.size};
    struct image_size size;
    if (!image_format_find(request.format, &file.format, err) || !image_read_size(file, &size, err))
        return false;
    reply->height = size.height;
    reply->width = size.width;
    double start = processor_seconds();
    bool checked = image_check(file, err);
    reply->check_seconds = processor_seconds() - start;
    if (request.height < 0)
        return checked;
    if (request.height > 0)
        size = (struct image_size){request.height, request.width};
    reply->size = (uint64_t)size.height * size.width * IMAGE_CHANNELS;
    struct error decode_err;
    if (!(*pixels = memory_new(reply->size, 1, err)))
        return false;
    start = processor_seconds();
    bool decoded = image_decode(file, size, *pixels, &decode_err);
    reply->decode_seconds = processor_seconds() - start;
    if (checked && !decoded)
        *err = decode_err;
    if (checked != decoded && err->kind == ERROR_USER) {
        fprintf(stderr, "only %s failed: %s\n", checked ? "image_decode" : "image_check", err->message);
        exit(1);
    }
    return checked && decoded;
}

int main(void)
{
    for (struct request request; fread(&request, sizeof request, 1, stdin) == 1;) {
        struct error err;
        uint8_t *bytes = memory_new(request.size, 1, &err), *pixels = NULL;
        if (!bytes || fread(bytes, 1, request.size, stdin) != request.size) {
            free(bytes);
            return 2;
        }
        request.format[sizeof request.format - 1] = '\0';
        struct reply reply = {0};
        reply.failed = !process(request, bytes, &reply, &pixels, &err);
        if (reply.failed) {
            reply.error_kind = (int32_t)err.kind;
            reply.size = strlen(err.message);
        }
        fwrite(&reply, sizeof reply, 1, stdout);
        if (reply.size > 0)
            fwrite(reply.failed ? (void *)err.message : pixels, 1, reply.size, stdout);
        fflush(stdout);
        free(pixels);
        free(bytes);
    }
    return 0;
}
