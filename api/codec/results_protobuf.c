/* Encodes the results of training and sampling as protobuf: the messages Trained and Sampled of wire.proto.
 *
 * protobuf-c can only pack a whole message at once, so this file writes the fields itself. A field that holds a message
 * starts with that message's length, which is found by first describing the message without a writer. */
#include "api/codec/result_writer.h"
#include "api/codec/wire.pb-c.h"

#include <string.h>

#define BYTES_PER_BATCH (32 * KIB)
#define ELEMENTS_PER_BATCH 4096 /* of an array whose elements are converted one by one */

/* Fills the rows of the prompt's top-k table that were not scored. Their tokens are 0. */
#define UNSCORED_LOGPROB (-99999.0F)

struct message {
    const ProtobufCMessageDescriptor *type;
    struct result_writer *writer; /* NULL if the message is only being measured */
    size_t size;
};

/* Fields. */

static void put_raw(struct message *message, const void *bytes, size_t size)
{
    message->size += size;
    if (message->writer)
        result_writer_append(message->writer, bytes, size);
}

static void put_varint(struct message *message, uint64_t value)
{
    uint8_t bytes[10];
    size_t size = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[size++] = (uint8_t)(value | 0x80);
    bytes[size++] = (uint8_t)value;
    put_raw(message, bytes, size);
}

static const ProtobufCFieldDescriptor *put_tag(struct message *message, const char *name, ProtobufCWireType wire_type)
{
    const ProtobufCFieldDescriptor *field = protobuf_c_message_descriptor_get_field_by_name(message->type, name);
    put_varint(message, field->id << 3 | wire_type);
    return field;
}

static void put_number(struct message *message, const char *name, uint64_t value)
{
    put_tag(message, name, PROTOBUF_C_WIRE_TYPE_VARINT);
    put_varint(message, value);
}

static void put_text(struct message *message, const char *name, const char *text)
{
    put_tag(message, name, PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    put_varint(message, strlen(text));
    put_raw(message, text, strlen(text));
}

/* Puts a field of bytes. The array's encoder must give exactly `size` of them. */
static void put_array(struct message *message, const char *name, size_t size, struct result_array array)
{
    put_tag(message, name, PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    put_varint(message, size);
    message->size += size;
    if (message->writer)
        result_writer_add_array(message->writer, array);
}

static void encode_bytes(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    result_writer_append(writer, (const uint8_t *)array->source + first, end - first);
}

/* Puts an array as it lies in memory. NULL stands for an empty one. */
static void put_bytes(struct message *message, const char *name, const void *elements, size_t count, size_t size)
{
    size = elements ? count * size : 0;
    put_array(message, name, size, (struct result_array){encode_bytes, elements, size, BYTES_PER_BATCH});
}

/* Puts a field that holds the message which `describe` makes of `source`. */
static void put_message(struct message *message, const char *name,
                        void (*describe)(struct message *message, const void *source), const void *source)
{
    struct message inner = {put_tag(message, name, PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)->descriptor};
    describe(&inner, source);
    put_varint(message, inner.size);
    message->size += inner.size;
    if (message->writer)
        describe(&(struct message){inner.type, message->writer}, source);
}

static void append_int64(struct result_writer *writer, int64_t value)
{
    result_writer_append(writer, &value, sizeof value);
}

/* The result of training. */

/* The logprobs of consecutive datums of equal width. */
struct record {
    const struct output_shape *shapes;
    size_t datum_count;
    const float *logprobs;
    size_t logprob_count;
};

static size_t logprob_count_of(const struct output_shape *shape)
{
    return (size_t)shape->length * (size_t)MAX(shape->width, 1);
}

static void encode_offsets(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    const struct output_shape *shapes = array->source;
    for (size_t i = first; i < end; i++) {
        array->total += i > 0 ? logprob_count_of(&shapes[i - 1]) * sizeof(float) : 0;
        append_int64(writer, (int64_t)array->total);
    }
}

static void describe_batched(struct message *message, const void *source)
{
    const struct record *record = source;
    size_t offset_count = record->datum_count + 1;
    put_bytes(message, "data", record->logprobs, record->logprob_count, sizeof(float));
    put_array(message, "offsets", offset_count * sizeof(int64_t),
              (struct result_array){encode_offsets, record->shapes, offset_count, ELEMENTS_PER_BATCH});
    put_number(message, "dtype", WIRE__DTYPE__FLOAT32);
    if (record->shapes[0].width > 0)
        put_number(message, "trailing_shape", (uint64_t)record->shapes[0].width);
}

static void describe_logprobs_field(struct message *message, const void *record)
{
    put_text(message, "key", "logprobs");
    put_message(message, "value", describe_batched, record);
}

static void describe_record(struct message *message, const void *source)
{
    const struct record *record = source;
    put_message(message, "fields", describe_logprobs_field, record);
    put_number(message, "num_datums", record->datum_count);
}

struct metric {
    const char *name;
    double value;
};

static void describe_metric(struct message *message, const void *source)
{
    const struct metric *metric = source;
    put_text(message, "key", metric->name);
    put_tag(message, "value", PROTOBUF_C_WIRE_TYPE_64BIT);
    put_raw(message, &metric->value, sizeof metric->value);
}

/* Each record is a section, and the last section has the rest. */
static bool describe_trained(struct result_writer *writer)
{
    const struct train_result *trained = &writer->result.trained;
    struct message message = {&wire__trained__descriptor, writer};
    if (writer->datum < (size_t)trained->datum_count) {
        struct record record = {.shapes = trained->shapes + writer->datum,
                                .logprobs = trained->logprobs + writer->values};
        while (writer->datum + record.datum_count < (size_t)trained->datum_count &&
               record.shapes[record.datum_count].width == record.shapes[0].width)
            record.logprob_count += logprob_count_of(&record.shapes[record.datum_count++]);
        put_message(&message, "loss_fn_outputs", describe_record, &record);
        writer->datum += record.datum_count;
        writer->values += record.logprob_count;
        return true;
    }
    put_text(&message, "loss_fn_output_type", "ArrayRecord");

    /* The SDK splits a large batch into several requests. The part of a metric's name after its only colon tells the
     * SDK how to reduce the metric over them. */
    const struct loss_metrics *loss = &trained->metrics;
    const struct metric metrics[] = {
        {"loss:sum", loss->sum}, {"sampler_gap:mean", loss->mean_gap}, {"sampler_gap:max", loss->max_gap}};
    for (size_t i = 0; i < (loss->has_gap ? COUNT_OF(metrics) : 1); i++)
        put_message(&message, "metrics", describe_metric, &metrics[i]);
    return false;
}

/* The result of sampling. */

static size_t table_size(const struct logprob_table *table)
{
    return (size_t)table->rows * (size_t)table->width;
}

static void describe_top_k(struct message *message, const void *source)
{
    const struct logprob_table *table = source;
    put_bytes(message, "tokens", table->tokens, table_size(table), sizeof *table->tokens);
    put_bytes(message, "logprobs", table->logprobs, table_size(table), sizeof *table->logprobs);
    put_number(message, "width", (uint64_t)table->width);
    put_number(message, "rows", (uint64_t)table->rows);
}

/* The response's top-k table of the prompt has a row for every token, and the result's only for the scored ones. The
 * elements of `scored` have four bytes, like `filler`. */
static void encode_padded(struct result_writer *writer, const void *scored, const void *filler, size_t first,
                          size_t end)
{
    const struct sample_result *sampled = &writer->result.sampled;
    size_t unscored = (size_t)(sampled->prompt_length - sampled->top.rows) * (size_t)sampled->top.width;
    for (; first < MIN(end, unscored); first++)
        result_writer_append(writer, filler, sizeof(float));
    if (first < end)
        result_writer_append(writer, (const float *)scored + (first - unscored), (end - first) * sizeof(float));
}

static void encode_padded_tokens(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    encode_padded(writer, array->source, &(int32_t){0}, first, end);
}

static void encode_padded_logprobs(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    encode_padded(writer, array->source, &(float){UNSCORED_LOGPROB}, first, end);
}

static void describe_prompt_top_k(struct message *message, const void *source)
{
    const struct sample_result *sampled = source;
    const struct logprob_table *top = &sampled->top;
    size_t count = (size_t)sampled->prompt_length * (size_t)top->width;
    put_array(message, "tokens", count * sizeof(int32_t),
              (struct result_array){encode_padded_tokens, top->tokens, count, ELEMENTS_PER_BATCH});
    put_array(message, "logprobs", count * sizeof(float),
              (struct result_array){encode_padded_logprobs, top->logprobs, count, ELEMENTS_PER_BATCH});
    put_number(message, "width", (uint64_t)top->width);
    put_number(message, "rows", (uint64_t)sampled->prompt_length);
}

static void put_shape(struct message *message, Wire__Dtype dtype, int rows, int width)
{
    put_number(message, "dtype", dtype);
    put_number(message, "shape", (uint64_t)rows);
    put_number(message, "shape", (uint64_t)width);
}

static void encode_as_int64(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    const int32_t *values = array->source;
    for (size_t i = first; i < end; i++)
        append_int64(writer, values[i]);
}

static void put_as_int64(struct message *message, const char *name, const int32_t *values, size_t count)
{
    put_array(message, name, count * sizeof(int64_t),
              (struct result_array){encode_as_int64, values, count, ELEMENTS_PER_BATCH});
}

static void describe_dense_tokens(struct message *message, const void *source)
{
    const struct logprob_table *table = source;
    put_as_int64(message, "dense", table->tokens, table_size(table));
    put_shape(message, WIRE__DTYPE__INT64, table->rows, table->width);
}

static void describe_dense_logprobs(struct message *message, const void *source)
{
    const struct logprob_table *table = source;
    put_bytes(message, "dense", table->logprobs, table_size(table), sizeof *table->logprobs);
    put_shape(message, WIRE__DTYPE__FLOAT32, table->rows, table->width);
}

static void describe_alternatives(struct message *message, const void *table)
{
    put_message(message, "tokens", describe_dense_tokens, table);
    put_message(message, "logprobs", describe_dense_logprobs, table);
}

static void describe_csr(struct message *message, const void *source)
{
    const struct target_table *table = source;
    put_bytes(message, "values", table->logprobs, (size_t)table->count, sizeof *table->logprobs);
    put_as_int64(message, "row_starts", table->row_starts, (size_t)table->rows + 1);
    put_as_int64(message, "columns", table->columns, (size_t)table->count);
}

/* Gives 0 wherever the request named no token. The columns of a dense request's entries rise within each row, and
 * `total` is the index of the next entry. */
static void encode_dense_targets(struct result_writer *writer, struct result_array *array, size_t first, size_t end)
{
    const struct target_table *table = array->source;
    for (size_t i = first, width = (size_t)table->width; i < end; i++) {
        bool is_named = array->total < (size_t)table->row_starts[i / width + 1] &&
                        (size_t)table->columns[array->total] == i % width;
        float logprob = is_named ? table->logprobs[array->total++] : 0;
        result_writer_append(writer, &logprob, sizeof logprob);
    }
}

static void describe_targets(struct message *message, const void *source)
{
    const struct target_table *table = source;
    size_t count = (size_t)table->rows * (size_t)table->width;
    if (table->sparse)
        put_message(message, "sparse", describe_csr, table);
    else
        put_array(message, "dense", count * sizeof(float),
                  (struct result_array){encode_dense_targets, table, count, ELEMENTS_PER_BATCH});
    put_shape(message, WIRE__DTYPE__FLOAT32, table->rows, table->width);
}

static void describe_completion(struct message *message, const void *source)
{
    const struct completion *completion = source;
    put_number(message, "stop_reason", completion->stopped ? WIRE__STOP_REASON__STOP : WIRE__STOP_REASON__LENGTH);
    put_bytes(message, "tokens", completion->tokens, (size_t)completion->length, sizeof *completion->tokens);
    put_bytes(message, "logprobs", completion->logprobs, (size_t)completion->length, sizeof *completion->logprobs);
    if (completion->top.width > 0)
        put_message(message, "top", describe_top_k, &completion->top);
}

/* Each completion is a section, and the last section has the rest. */
static bool describe_sampled(struct result_writer *writer)
{
    const struct sample_result *sampled = &writer->result.sampled;
    struct message message = {&wire__sampled__descriptor, writer};
    if (writer->section < (size_t)sampled->count) {
        put_message(&message, "sequences", describe_completion, &sampled->completions[writer->section]);
        return true;
    }
    put_bytes(&message, "prompt_logprobs", sampled->prompt_logprobs, (size_t)sampled->prompt_length, sizeof(float));
    if (sampled->top.width > 0)
        put_message(&message, "top", describe_prompt_top_k, sampled);
    put_number(&message, "cached_tokens", (uint64_t)sampled->cached_tokens);
    if (sampled->targets.width > 0)
        put_message(&message, "targets", describe_targets, &sampled->targets);
    if (sampled->alternatives.width > 0)
        put_message(&message, "alternatives", describe_alternatives, &sampled->alternatives);
    return false;
}

bool result_format_protobuf(struct result_writer *writer)
{
    return writer->result.kind == RESULT_TRAINED ? describe_trained(writer) : describe_sampled(writer);
}
