#include "base/stream.h"

#include "base/memory.h"

#include <archive.h>
#include <archive_entry.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void stream_destroy(struct stream *source)
{
    if (source)
        source->destroy(source);
}

static bool more_text(struct stream *source, struct buffer *out, struct error *err)
{
    return buffer_append(out, source + 1, source->size, err);
}

static void destroy_text(struct stream *source)
{
    free(source);
}

struct stream *stream_of_text(const char *text, struct error *err)
{
    struct stream *source = memory_new(1, sizeof *source + strlen(text), err);
    if (source) {
        *source = (struct stream){strlen(text), more_text, destroy_text};
        memcpy(source + 1, text, source->size);
    }
    return source;
}
