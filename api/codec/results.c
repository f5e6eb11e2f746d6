#include "api/codec/results.h"

#include "api/codec/wire.pb-c.h"

/* The messages are only read, though protobuf-c's fields are not constant. */
static ProtobufCBinaryData bytes_of(const void *items, size_t count, size_t size)
{
    return (ProtobufCBinaryData){items ? count * size : 0, (uint8_t *)items};
}

static bool pack(const ProtobufCMessage *message, struct buffer *out, struct error *err)
{
    uint8_t *bytes = buffer_extend(out, protobuf_c_message_get_packed_size(message), err);
    if (bytes)
        protobuf_c_message_pack(message, bytes);
    return bytes != NULL;
}

/* The logprobs of consecutive datums of one width. */
struct record {
    Wire__Record message;
    Wire__Field field, *fields[1];
    Wire__Batched tensor;
    int64_t width;
};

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

static bool pack_trained(const struct trained *trained, struct arena *arena, struct buffer *out, struct error *err)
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

    /* After its one colon, a name says how the SDK combines the chunks of a batch. */
    const struct loss_summary *summary = &trained->summary;
    Wire__Number numbers[] = {metric("loss:sum", summary->sum), metric("sampler_gap:mean", summary->mean_gap),
                              metric("sampler_gap:max", summary->largest_gap)};
    Wire__Number *metrics[] = {&numbers[0], &numbers[1], &numbers[2]};
    message.metrics = metrics;
    message.n_metrics = summary->has_gap ? COUNT_OF(metrics) : 1;
    return pack(&message.base, out, err);
}

static bool pack_samples(const struct samples *samples, struct arena *arena, struct buffer *out, struct error *err)
{
    Wire__Sampled message = WIRE__SAMPLED__INIT;
    message.n_sequences = (size_t)samples->count;
    message.sequences = arena_new(arena, message.n_sequences, sizeof(Wire__Sequence *), err);
    Wire__Sequence *sequences = arena_new(arena, message.n_sequences, sizeof *sequences, err);
    if (!message.sequences || !sequences)
        return false;
    for (size_t i = 0; i < message.n_sequences; i++) {
        const struct sample *sample = &samples->samples[i];
        wire__sequence__init(&sequences[i]);
        sequences[i].stop_reason = sample->stopped ? WIRE__STOP_REASON__STOP : WIRE__STOP_REASON__LENGTH;
        sequences[i].tokens = bytes_of(sample->tokens, (size_t)sample->length, sizeof *sample->tokens);
        sequences[i].logprobs = bytes_of(sample->logprobs, (size_t)sample->length, sizeof *sample->logprobs);
        message.sequences[i] = &sequences[i];
    }
    message.prompt_logprobs = bytes_of(samples->prompt_logprobs, (size_t)samples->prompt_length, sizeof(float));
    return pack(&message.base, out, err);
}

bool result_is_protobuf(const struct result *result)
{
    return result->kind == RESULT_TRAINED || result->kind == RESULT_SAMPLED;
}

bool result_to_protobuf(const struct result *result, struct arena *arena, struct buffer *out, struct error *err)
{
    return result->kind == RESULT_TRAINED ? pack_trained(&result->trained, arena, out, err)
                                          : pack_samples(&result->samples, arena, out, err);
}

json_t *result_to_json(const struct result *result)
{
    switch (result->kind) {
    case RESULT_READY:
        return json_pack("{ss ss*}", "model_id", result->run, "path", result->path);
    case RESULT_STEPPED:
        return json_pack("{s{sf}}", "metrics", "unclipped_grad_l2:mean", result->gradient_norm);
    case RESULT_SAVED:
        return json_pack("{ss}", "path", result->path);
    case RESULT_PUBLISHED:
        return json_pack("{ss}", "sampling_session_id", result->sampler);
    case RESULT_FAILED:
        return json_pack("{ss ss}", "error", result->error.message, "category",
                         result->error.kind == ERROR_SERVER ? "server" : "user");
    case RESULT_TRAINED:
    case RESULT_SAMPLED:
        break;
    }
    return json_pack("{ss ss}", "error", "this result is served only as protobuf: upgrade the tinker SDK", "category",
                     "user");
}
