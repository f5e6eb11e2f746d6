#include "api/codec/results.h"

#include "api/codec/wire.pb-c.h"

/* Wraps an array without copying it. Casting away const is safe, because packing only reads a message. */
static ProtobufCBinaryData bytes_of(const void *elements, size_t count, size_t size)
{
    return (ProtobufCBinaryData){elements ? count * size : 0, (uint8_t *)elements};
}

static bool pack(const ProtobufCMessage *message, struct buffer *out, struct error *err)
{
    uint8_t *bytes = buffer_extend(out, protobuf_c_message_get_packed_size(message), err);
    if (bytes)
        protobuf_c_message_pack(message, bytes);
    return bytes != NULL;
}

/* The messages that carry the logprobs of consecutive datums of equal width. */
struct record {
    Wire__Record message;
    Wire__Field field, *fields[1];
    Wire__Batched tensor;
    int64_t width;
};

/* Makes the record for `count` datums, and advances `logprobs` past their values. */
static Wire__Record *make_record(const struct output_shape *shapes, size_t count, const float **logprobs,
                                 struct arena *arena, struct error *err)
{
    struct record *record = arena_new(arena, 1, sizeof *record, err);
    int64_t *offsets = arena_new(arena, count + 1, sizeof *offsets, err);
    if (!record || !offsets)
        return NULL;
    for (size_t i = 0; i < count; i++)
        offsets[i + 1] = offsets[i] + (int64_t)shapes[i].length * MAX(shapes[i].width, 1) * (int64_t)sizeof(float);
    *record =
        (struct record){WIRE__RECORD__INIT, WIRE__FIELD__INIT, {&record->field}, WIRE__BATCHED__INIT, shapes[0].width};
    record->tensor.data = bytes_of(*logprobs, (size_t)offsets[count], 1);
    record->tensor.offsets = bytes_of(offsets, count + 1, sizeof *offsets);
    record->tensor.dtype = WIRE__DTYPE__FLOAT32;
    record->tensor.n_trailing_shape = record->width > 0;
    record->tensor.trailing_shape = &record->width;
    record->field.key = "logprobs";
    record->field.value = &record->tensor;
    record->message.n_fields = 1;
    record->message.fields = record->fields;
    record->message.num_datums = (int64_t)count;
    *logprobs += record->tensor.data.len / sizeof(float);
    return &record->message;
}

static Wire__Number metric(char *name, double value)
{
    Wire__Number number = WIRE__NUMBER__INIT;
    number.key = name;
    number.value = value;
    return number;
}

static bool pack_trained(const struct train_result *trained, struct arena *arena, struct buffer *out, struct error *err)
{
    Wire__Trained message = WIRE__TRAINED__INIT;
    size_t count = (size_t)trained->datum_count;
    message.loss_fn_output_type = "ArrayRecord";
    message.loss_fn_outputs = arena_new(arena, count, sizeof(Wire__Record *), err);
    if (!message.loss_fn_outputs)
        return false;
    const float *logprobs = trained->logprobs;
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && trained->shapes[end].width == trained->shapes[first].width)
            end++;
        Wire__Record *record = make_record(trained->shapes + first, end - first, &logprobs, arena, err);
        if (!record)
            return false;
        message.loss_fn_outputs[message.n_loss_fn_outputs++] = record;
    }

    /* The SDK splits a large batch into several requests. The part of a metric's name after its only colon tells the
     * SDK how to reduce the metric over them. */
    const struct loss_summary *summary = &trained->summary;
    Wire__Number numbers[] = {metric("loss:sum", summary->sum), metric("sampler_gap:mean", summary->mean_gap),
                              metric("sampler_gap:max", summary->max_gap)};
    Wire__Number *metrics[] = {&numbers[0], &numbers[1], &numbers[2]};
    message.metrics = metrics;
    message.n_metrics = summary->has_gap ? COUNT_OF(metrics) : 1;
    return pack(&message.base, out, err);
}

static size_t table_size(const struct logprob_table *table)
{
    return (size_t)table->rows * (size_t)table->width;
}

/* Fills in `top` and returns it, or returns NULL if the table was not asked for. */
static Wire__Top *make_top_k(const struct logprob_table *table, Wire__Top *top)
{
    wire__top__init(top);
    top->tokens = bytes_of(table->tokens, table_size(table), sizeof *table->tokens);
    top->logprobs = bytes_of(table->logprobs, table_size(table), sizeof *table->logprobs);
    top->width = (uint32_t)table->width;
    top->rows = (uint32_t)table->rows;
    return table->width > 0 ? top : NULL;
}

/* A tensor message, with the storage that it points to. */
struct wire_tensor {
    Wire__Tensor message;
    Wire__Sparse sparse;
    int64_t shape[2];
};

/* Fills in `tensor` with `values` in the table's shape. Returns its message, or NULL if the table was not asked for. */
static Wire__Tensor *make_dense(const struct logprob_table *table, const void *values, Wire__Dtype dtype,
                                struct wire_tensor *tensor)
{
    *tensor = (struct wire_tensor){WIRE__TENSOR__INIT, WIRE__SPARSE__INIT, {table->rows, table->width}};
    tensor->message.layout_case = WIRE__TENSOR__LAYOUT_DENSE;
    tensor->message.dense =
        bytes_of(values, table_size(table), dtype == WIRE__DTYPE__INT64 ? sizeof(int64_t) : sizeof(float));
    tensor->message.dtype = dtype;
    tensor->message.n_shape = 2;
    tensor->message.shape = tensor->shape;
    return table->width > 0 ? &tensor->message : NULL;
}

/* Converts a tensor from make_dense to CSR, keeping only the logprobs for which the request named a token. */
static bool convert_to_sparse(const struct logprob_table *table, struct wire_tensor *tensor, struct arena *arena,
                              struct error *err)
{
    int64_t *starts = arena_new(arena, (size_t)table->rows + 1, sizeof *starts, err),
            *columns = arena_new(arena, table_size(table), sizeof *columns, err);
    float *values = arena_new(arena, table_size(table), sizeof *values, err);
    if (!starts || !columns || !values)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < table_size(table); i++) {
        columns[count] = (int64_t)(i % (size_t)table->width);
        values[count] = table->logprobs[i];
        count += table->tokens[i] >= 0;
        starts[i / (size_t)table->width + 1] = (int64_t)count;
    }
    tensor->sparse.values = bytes_of(values, count, sizeof *values);
    tensor->sparse.row_starts = bytes_of(starts, (size_t)table->rows + 1, sizeof *starts);
    tensor->sparse.columns = bytes_of(columns, count, sizeof *columns);
    tensor->message.layout_case = WIRE__TENSOR__LAYOUT_SPARSE;
    tensor->message.sparse = &tensor->sparse;
    return true;
}

static bool pack_sampled(const struct sample_result *sampled, struct arena *arena, struct buffer *out,
                         struct error *err)
{
    Wire__Sampled message = WIRE__SAMPLED__INIT;
    message.n_sequences = (size_t)sampled->count;
    message.sequences = arena_new(arena, message.n_sequences, sizeof(Wire__Sequence *), err);
    Wire__Sequence *sequences = arena_new(arena, message.n_sequences, sizeof *sequences, err);
    Wire__Top *tops = arena_new(arena, message.n_sequences + 1, sizeof *tops, err);
    int64_t *alternative_tokens = arena_new(arena, table_size(&sampled->alternatives), sizeof *alternative_tokens, err);
    if (!message.sequences || !sequences || !tops || !alternative_tokens)
        return false;
    for (size_t i = 0; i < message.n_sequences; i++) {
        const struct completion *completion = &sampled->completions[i];
        wire__sequence__init(&sequences[i]);
        sequences[i].stop_reason = completion->stopped ? WIRE__STOP_REASON__STOP : WIRE__STOP_REASON__LENGTH;
        sequences[i].tokens = bytes_of(completion->tokens, (size_t)completion->length, sizeof *completion->tokens);
        sequences[i].logprobs =
            bytes_of(completion->logprobs, (size_t)completion->length, sizeof *completion->logprobs);
        sequences[i].top = make_top_k(&completion->top, &tops[i]);
        message.sequences[i] = &sequences[i];
    }
    message.prompt_logprobs = bytes_of(sampled->prompt_logprobs, (size_t)sampled->prompt_length, sizeof(float));
    message.top = make_top_k(&sampled->top, &tops[sampled->count]);
    message.cached_tokens = sampled->cached_tokens;

    struct wire_tensor targets, tokens, logprobs;
    Wire__Alternatives alternatives = WIRE__ALTERNATIVES__INIT;
    for (size_t i = 0; i < table_size(&sampled->alternatives); i++)
        alternative_tokens[i] = sampled->alternatives.tokens[i];
    alternatives.tokens = make_dense(&sampled->alternatives, alternative_tokens, WIRE__DTYPE__INT64, &tokens);
    alternatives.logprobs =
        make_dense(&sampled->alternatives, sampled->alternatives.logprobs, WIRE__DTYPE__FLOAT32, &logprobs);
    message.alternatives = alternatives.tokens ? &alternatives : NULL;
    message.targets = make_dense(&sampled->targets, sampled->targets.logprobs, WIRE__DTYPE__FLOAT32, &targets);
    return (!sampled->sparse_targets || convert_to_sparse(&sampled->targets, &targets, arena, err)) &&
           pack(&message.base, out, err);
}

bool result_is_protobuf(const struct result *result)
{
    return result->kind == RESULT_TRAINED || result->kind == RESULT_SAMPLED;
}

bool result_to_protobuf(const struct result *result, struct arena *arena, struct buffer *out, struct error *err)
{
    return result->kind == RESULT_TRAINED ? pack_trained(&result->trained, arena, out, err)
                                          : pack_sampled(&result->sampled, arena, out, err);
}
