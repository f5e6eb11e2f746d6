#include "api/codec/result_writer.h"

#include "api/codec/results.h"

#include <stdlib.h>

/* The stream gives about this many bytes at a time. JSON is much slower to make. */
#define PROTOBUF_PART_SIZE (64 * KIB)
#define JSON_PART_SIZE (4 * KIB)

void result_writer_append(struct result_writer *writer, const void *bytes, size_t size)
{
    writer->failed = writer->failed || !buffer_append(writer->out, bytes, size, writer->err);
}

void result_writer_add_array(struct result_writer *writer, struct result_array array)
{
    array.offset = writer->literal.size;
    writer->failed = writer->failed || !buffer_append(&writer->arrays, &array, sizeof array, writer->err);
}

static void next_section(struct result_writer *writer)
{
    writer->literal.size = writer->arrays.size = writer->literal_done = writer->array = 0;
    writer->out = &writer->literal;
    writer->is_last_section = !writer->format(writer);
    writer->section++;
}

/* Writes the section's next literal bytes, or a batch of its next array. Returns false if nothing is left of it. */
static bool continue_section(struct result_writer *writer, struct buffer *out)
{
    struct result_array *array = writer->array < writer->arrays.size / sizeof *array
                                     ? (struct result_array *)writer->arrays.data + writer->array
                                     : NULL;
    size_t literal_end = array ? array->offset : writer->literal.size;
    writer->out = out;
    if (writer->literal_done < literal_end) {
        result_writer_append(writer, writer->literal.data + writer->literal_done, literal_end - writer->literal_done);
        writer->literal_done = literal_end;
    } else if (array && writer->array_done < array->count) {
        size_t first = writer->array_done;
        writer->array_done = MIN(first + array->batch, array->count);
        array->encode(writer, array, first, writer->array_done);
    } else if (array) {
        writer->array++;
        writer->array_done = 0;
    } else {
        return false;
    }
    return true;
}

static bool more(struct stream *stream, struct buffer *out, struct error *err)
{
    struct result_writer *writer = (struct result_writer *)stream;
    size_t end = out->size + (writer->format == result_format_json ? JSON_PART_SIZE : PROTOBUF_PART_SIZE);
    writer->err = err;
    while (!writer->failed && out->size < end && !stream->ended) {
        if (continue_section(writer, out))
            continue;
        if (writer->is_last_section)
            stream->ended = true;
        else
            next_section(writer);
    }
    return !writer->failed;
}

static void destroy(struct stream *stream)
{
    struct result_writer *writer = (struct result_writer *)stream;
    writer->release(writer->owner);
    buffer_free(&writer->literal);
    buffer_free(&writer->arrays);
    arena_free(&writer->arena);
    free(writer);
}

bool result_has_arrays(const struct result *result)
{
    return result->kind == RESULT_TRAINED || result->kind == RESULT_SAMPLED;
}

struct stream *result_to_stream(const struct result *result, struct arena *arena, bool as_protobuf,
                                void (*release)(void *owner), void *owner, struct error *err)
{
    struct result_writer *writer = memory_new(1, sizeof *writer, err);
    if (!writer)
        return NULL;
    *writer = (struct result_writer){
        .stream = {STREAM_SIZE_UNKNOWN, more, destroy},
        .result = *result,
        .format = as_protobuf ? result_format_protobuf : result_format_json,
        .arena = *arena,
        .release = release,
        .owner = owner,
    };
    *arena = (struct arena){0};
    return &writer->stream;
}
