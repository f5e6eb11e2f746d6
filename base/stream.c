#include "base/stream.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

void stream_destroy(struct stream *stream)
{
    if (stream)
        stream->destroy(stream);
}

static bool more_text(struct stream *stream, struct buffer *out, struct error *err)
{
    return buffer_append(out, stream + 1, stream->size, err);
}

static void destroy_text(struct stream *stream)
{
    free(stream);
}

struct stream *stream_of_text(const char *text, struct error *err)
{
    struct stream *stream = memory_new(1, sizeof *stream + strlen(text), err);
    if (stream) {
        *stream = (struct stream){strlen(text), more_text, destroy_text};
        memcpy(stream + 1, text, stream->size);
    }
    return stream;
}
