/* Turns a result into a stream of bytes, a little at a time. However large the result is, a response then takes little
 * memory, and never keeps an HTTP thread for long.
 *
 * A format describes the result as a series of sections, such as one for each completion. A section is literal bytes
 * and, between them, arrays whose elements are encoded only when the stream gets to them. The first failure sets
 * `failed`, and later calls then do nothing. */
#pragma once

#include "base/stream.h"
#include "engine/request.h"

struct result_writer;
struct result_array;

/* Encodes the elements from `first` up to `end`, with result_writer_append. */
typedef void result_array_encoder(struct result_writer *writer, struct result_array *array, size_t first, size_t end);

struct result_array {
    result_array_encoder *encode;
    const void *source; /* must last as long as the result */
    size_t count;
    size_t batch;  /* how many elements to encode at a time */
    size_t total;  /* for the encoder to keep a running sum in */
    size_t offset; /* set by the writer: the array's place among the literal bytes */
};

/* Describes the next section, and returns whether any more follow. */
typedef bool result_format(struct result_writer *writer);

struct result_writer {
    struct stream stream; /* must be first */
    struct result result;
    result_format *format;

    /* For the format. They start at 0. */
    size_t section;       /* the index of the section to describe */
    size_t datum, values; /* how many of a training result's datums and logprobs have been described */

    /* The rest is the writer's own. */
    struct buffer literal, arrays;          /* the present section */
    size_t literal_done, array, array_done; /* how far the stream has got in it */
    struct buffer *out;                     /* where result_writer_append writes */
    bool is_last_section, failed;
    struct error *err;
    struct arena arena;
    void (*release)(void *owner);
    void *owner;
};

/* Adds literal bytes to the section or, when an array's encoder calls it, to the stream. */
void result_writer_append(struct result_writer *writer, const void *bytes, size_t size);
void result_writer_add_array(struct result_writer *writer, struct result_array array);

/* The formats of the results of training and sampling. */
result_format result_format_protobuf, result_format_json;
