#include "base/source.h"

#include "base/memory.h"

#include <archive.h>
#include <archive_entry.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void source_destroy(struct source *source)
{
    if (source)
        source->destroy(source);
}

static bool more_text(struct source *source, struct buffer *out, struct error *err)
{
    return buffer_append(out, source + 1, source->size, err);
}

static void destroy_text(struct source *source)
{
    free(source);
}

struct source *source_of_text(const char *text, struct error *err)
{
    struct source *source = memory_new(1, sizeof *source + strlen(text), err);
    if (source) {
        *source = (struct source){strlen(text), more_text, destroy_text};
        memcpy(source + 1, text, source->size);
    }
    return source;
}
