#include "api/codec/results.h"

#include "api/codec/wire.pb-c.h"

/* Fills the rows of the prompt's top-k table that were not scored. Their tokens are 0. */
#define UNSCORED_LOGPROB (-99999.0F)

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

/* Gives the prompt's top-k table as the response has it, with a row for every token. */
static bool pad_prompt_top(const struct sample_result *sampled, struct logprob_table *out, struct arena *arena,
                           struct error *err)
{
    *out = (struct logprob_table){sampled->prompt_length, sampled->top.width};
    size_t scored = table_size(&sampled->top), unscored = table_size(out) - scored;
    int32_t *tokens = arena_new(arena, table_size(out), sizeof *tokens, err);
    float *logprobs = arena_new(arena, table_size(out), sizeof *logprobs, err);
    if (!tokens || !logprobs)
        return false;
    for (size_t i = 0; i < unscored; i++)
        logprobs[i] = UNSCORED_LOGPROB;
    for (size_t i = 0; i < scored; i++) {
        tokens[unscored + i] = sampled->top.tokens[i];
        logprobs[unscored + i] = sampled->top.logprobs[i];
    }
    out->tokens = tokens;
    out->logprobs = logprobs;
    return true;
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

/* Fills in `tensor` with the logprobs of the targets, and 0 wherever the request named no token. */
static bool make_dense_targets(const struct target_table *table, struct wire_tensor *tensor, struct arena *arena,
                               struct error *err)
{
    struct logprob_table shape = {table->rows, table->width};
    float *values = arena_new(arena, table_size(&shape), sizeof *values, err);
    for (int row = 0; values && row < table->rows; row++)
        for (int i = table->row_starts[row]; i < table->row_starts[row + 1]; i++)
            values[(size_t)row * (size_t)table->width + (size_t)table->columns[i]] = table->logprobs[i];
    make_dense(&shape, values, WIRE__DTYPE__FLOAT32, tensor);
    return values != NULL;
}

static const int64_t *to_int64(const int32_t *values, size_t count, struct arena *arena, struct error *err)
{
    int64_t *converted = arena_new(arena, count, sizeof *converted, err);
    for (size_t i = 0; converted && i < count; i++)
        converted[i] = values[i];
    return converted;
}

/* Fills in `tensor` with the logprobs of the targets in CSR form. */
static bool make_sparse_targets(const struct target_table *table, struct wire_tensor *tensor, struct arena *arena,
                                struct error *err)
{
    size_t count = (size_t)table->count, start_count = (size_t)table->rows + 1;
    const int64_t *starts = to_int64(table->row_starts, start_count, arena, err),
                  *columns = to_int64(table->columns, count, arena, err);
    make_dense(&(struct logprob_table){table->rows, table->width}, NULL, WIRE__DTYPE__FLOAT32, tensor);
    tensor->sparse.values = bytes_of(table->logprobs, count, sizeof *table->logprobs);
    tensor->sparse.row_starts = bytes_of(starts, start_count, sizeof *starts);
    tensor->sparse.columns = bytes_of(columns, count, sizeof *columns);
    tensor->message.layout_case = WIRE__TENSOR__LAYOUT_SPARSE;
    tensor->message.sparse = &tensor->sparse;
    return starts && columns;
}

static bool pack_sampled(const struct sample_result *sampled, struct arena *arena, struct buffer *out,
                         struct error *err)
{
    Wire__Sampled message = WIRE__SAMPLED__INIT;
    message.n_sequences = (size_t)sampled->count;
    message.sequences = arena_new(arena, message.n_sequences, sizeof(Wire__Sequence *), err);
    Wire__Sequence *sequences = arena_new(arena, message.n_sequences, sizeof *sequences, err);
    Wire__Top *tops = arena_new(arena, message.n_sequences + 1, sizeof *tops, err);
    const int64_t *alternative_tokens =
        to_int64(sampled->alternatives.tokens, table_size(&sampled->alternatives), arena, err);
    struct logprob_table top;
    if (!message.sequences || !sequences || !tops || !alternative_tokens || !pad_prompt_top(sampled, &top, arena, err))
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
    message.top = make_top_k(&top, &tops[sampled->count]);
    message.cached_tokens = sampled->cached_tokens;

    struct wire_tensor targets, tokens, logprobs;
    Wire__Alternatives alternatives = WIRE__ALTERNATIVES__INIT;
    alternatives.tokens = make_dense(&sampled->alternatives, alternative_tokens, WIRE__DTYPE__INT64, &tokens);
    alternatives.logprobs =
        make_dense(&sampled->alternatives, sampled->alternatives.logprobs, WIRE__DTYPE__FLOAT32, &logprobs);
    message.alternatives = alternatives.tokens ? &alternatives : NULL;
    message.targets = sampled->targets.width > 0 ? &targets.message : NULL;
    return (sampled->targets.sparse ? make_sparse_targets : make_dense_targets)(&sampled->targets, &targets, arena,
                                                                                err) &&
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
