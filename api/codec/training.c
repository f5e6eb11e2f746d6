#include "api/codec/training.h"

#include "api/codec/chunks.h"
#include "base/text.h"

#include <inttypes.h>
#include <math.h>

/* These limits bound the memory that one request takes once it is parsed. Without them, a few bytes could describe a
 * huge sparse tensor or a huge tree of empty messages. */
#define MAX_VALUES ((size_t)1 << 26) /* in all tensors of loss_fn_inputs, with the zeros that sparse ones leave out */
#define MAX_UNPACKED_BYTES (256 * MIB)
#define ALLOCATION_OVERHEAD 32

/* Every cell of a sparse target_tokens is computed and returned, as a target of token 0 if it has no entry. So that the
 * cost follows what the client sent, a request may have FREE_TARGETS, and this many more for each row and each entry.
 */
#define TARGETS_PER_ENTRY 128
#define FREE_TARGETS ((size_t)1 << 20)

/* The arena of one request, and its running totals against the limits above. */
struct parse_state {
    struct arena *arena;
    size_t unpacked_bytes, target_count;
    size_t allowed_targets;
    bool out_of_memory;
    struct input_reader inputs;
};

/* protobuf-c allocates from the arena through this function and free_nothing. */
static void *allocate_bounded(void *context, size_t size)
{
    struct parse_state *state = context;
    struct error ignored;
    state->unpacked_bytes += size + ALLOCATION_OVERHEAD;
    if (state->unpacked_bytes > MAX_UNPACKED_BYTES)
        return NULL;
    void *memory = arena_new(state->arena, size, 1, &ignored);
    state->out_of_memory = state->out_of_memory || !memory;
    return memory;
}

static void free_nothing(void *context, void *memory)
{
    (void)context, (void)memory;
}

static bool is_sparse(const Wire__Tensor *tensor)
{
    return tensor->layout_case == WIRE__TENSOR__LAYOUT_SPARSE;
}

static size_t element_size(const Wire__Tensor *tensor)
{
    return tensor->dtype == WIRE__DTYPE__INT64 ? 8 : 4;
}

/* The casts are safe: protobuf-c gives each bytes field an allocation of its own, so the data is aligned. */
static double element_at(const Wire__Tensor *tensor, const ProtobufCBinaryData *values, size_t index)
{
    if (tensor->dtype == WIRE__DTYPE__FLOAT32)
        return ((const float *)values->data)[index];
    return tensor->dtype == WIRE__DTYPE__INT64 ? (double)((const int64_t *)values->data)[index]
                                               : ((const int32_t *)values->data)[index];
}

/* Checks that the tensor has shape [length] or [length, width], and sets `width`, to 0 in the first case. */
static bool read_shape(const Wire__Tensor *tensor, int length, int *width, struct error *err)
{
    if (!tensor || tensor->dtype < WIRE__DTYPE__FLOAT32 || tensor->dtype > WIRE__DTYPE__INT32)
        return fail(err, ERROR_USER, "it must be a tensor of float32 or int64");
    if (tensor->n_shape > 2 || (tensor->n_shape == 2 && (tensor->shape[1] < 1 || tensor->shape[1] > INT32_MAX)))
        return fail(err, ERROR_USER, "its shape must be [positions] or [positions, targets]");
    int64_t rows = tensor->n_shape > 0 ? tensor->shape[0]
                   : is_sparse(tensor) ? 0
                                       : (int64_t)(tensor->dense.len / element_size(tensor));
    if (rows != length)
        return fail(err, ERROR_USER, "it has %" PRId64 " positions, but model_input has %d tokens", rows, length);
    *width = tensor->n_shape == 2 ? (int)tensor->shape[1] : 0;
    return is_sparse(tensor) || tensor->dense.len == (size_t)length * (size_t)MAX(*width, 1) * element_size(tensor) ||
           fail(err, ERROR_USER, "its data does not fill its shape");
}

/* The array that a tensor's values are copied to. Exactly one of the two pointers is set. */
struct destination {
    int32_t *tokens;
    float *numbers;
    size_t row_size;
};

static bool store_value(const struct destination *to, size_t index, double value, struct error *err)
{
    if (to->numbers)
        to->numbers[index] = (float)value;
    else if (value >= 0 && value <= INT32_MAX && value == floor(value))
        to->tokens[index] = (int32_t)value;
    else
        return fail(err, ERROR_USER, "token %.17g at position %zu is outside the vocabulary", value,
                    index / to->row_size);
    return true;
}

/* Scatters a CSR tensor into the destination, which is zeroed beforehand. */
static bool read_sparse(const Wire__Tensor *tensor, size_t rows, const struct destination *to, struct error *err)
{
    const Wire__Sparse *sparse = tensor->sparse;
    const int64_t *starts = (const int64_t *)sparse->row_starts.data, *columns = (const int64_t *)sparse->columns.data;
    size_t count = sparse->values.len / element_size(tensor);
    bool valid = sparse->row_starts.len == (rows + 1) * sizeof *starts &&
                 sparse->columns.len == count * sizeof *columns && starts[0] == 0 && starts[rows] == (int64_t)count;
    for (size_t row = 0; valid && row < rows; row++) {
        valid = starts[row] <= starts[row + 1] && starts[row + 1] <= (int64_t)count;
        for (int64_t i = starts[row]; valid && i < starts[row + 1]; i++) {
            valid = columns[i] >= 0 && (size_t)columns[i] < to->row_size;
            if (valid && !store_value(to, row * to->row_size + (size_t)columns[i],
                                      element_at(tensor, &sparse->values, (size_t)i), err))
                return false;
        }
    }
    return valid || fail(err, ERROR_USER, "its sparse indexes do not fit its shape and values");
}

static bool read_values(const Wire__Tensor *tensor, const struct datum *datum, const struct destination *to,
                        struct error *err)
{
    if (is_sparse(tensor))
        return read_sparse(tensor, (size_t)datum->length, to, err);
    for (size_t i = 0; i < datum_target_count(datum); i++)
        if (!store_value(to, i, element_at(tensor, &tensor->dense, i), err))
            return false;
    return true;
}

static const Wire__Input *find_targets(const Wire__Datum *wire)
{
    for (size_t i = 0; i < wire->n_loss_fn_inputs; i++)
        if (text_equal(wire->loss_fn_inputs[i]->key, "target_tokens"))
            return wire->loss_fn_inputs[i];
    return NULL;
}

/* Returns how many values the request's tensors have by their shapes. One that is too large for a datum counts only as
 * the largest, so that it is left for the error that names its datum. */
static size_t count_values(const Wire__Training *wire)
{
    size_t total = 0;
    for (size_t i = 0; i < wire->n_data; i++) {
        for (size_t input = 0; input < wire->data[i]->n_loss_fn_inputs; input++) {
            const Wire__Tensor *tensor = wire->data[i]->loss_fn_inputs[input]->value;
            if (!tensor)
                continue;
            size_t count = tensor->n_shape == 0 && !is_sparse(tensor) ? tensor->dense.len / element_size(tensor) : 1;
            for (size_t axis = 0; axis < tensor->n_shape; axis++)
                count = MIN(count * MIN((size_t)tensor->shape[axis], DATUM_MAX_TARGETS), DATUM_MAX_TARGETS);
            total += count;
        }
    }
    return total;
}

/* Returns how many targets the request's size pays for. A dense tensor pays for all of its own. */
static size_t count_allowed_targets(const Wire__Training *wire)
{
    size_t allowed = FREE_TARGETS;
    for (size_t i = 0; i < wire->n_data; i++) {
        const Wire__Input *targets = find_targets(wire->data[i]);
        const Wire__Tensor *tensor = targets ? targets->value : NULL;
        if (tensor && is_sparse(tensor))
            allowed +=
                (tensor->sparse->row_starts.len + tensor->sparse->columns.len) / sizeof(int64_t) * TARGETS_PER_ENTRY;
        else if (tensor)
            allowed += tensor->dense.len / element_size(tensor);
    }
    return allowed;
}

static bool read_targets(struct parse_state *state, const Wire__Tensor *tensor, struct datum *datum, struct error *err)
{
    if (!read_shape(tensor, datum->length, &datum->width, err))
        return false;
    if (datum_target_count(datum) > DATUM_MAX_TARGETS)
        return fail(err, ERROR_USER, "its shape is [%d, %zu], and a datum may have %zu targets at most", datum->length,
                    datum_targets_per_position(datum), DATUM_MAX_TARGETS);
    state->target_count += datum_target_count(datum);
    if (state->target_count > state->allowed_targets)
        return fail(
            err, ERROR_USER,
            "it is too sparse for its shape, [%d, %d]: the sparse tensors of one request may have %zu cells, and "
            "%d more for each row and each entry. Use a narrower shape",
            datum->length, datum->width, FREE_TARGETS, TARGETS_PER_ENTRY);
    struct destination to = {arena_new(state->arena, datum_target_count(datum), sizeof(int32_t), err), NULL,
                             datum_targets_per_position(datum)};
    datum->targets = to.tokens;
    return to.tokens && read_values(tensor, datum, &to, err);
}

/* Reads one of a datum's loss_fn_inputs other than target_tokens, which must have been read first. */
static bool read_loss_input(struct parse_state *state, const Wire__Input *entry, struct datum *datum, struct error *err)
{
    enum loss_input input = 0;
    while (input < INPUT_COUNT && !text_equal(entry->key, loss_input_names[input]))
        input++;
    if (input == INPUT_COUNT || datum->inputs[input])
        return fail(err, ERROR_USER,
                    "a datum takes target_tokens, weights, logprobs, advantages and sequence_ratio_mask, once each");
    int width;
    if (!read_shape(entry->value, datum->length, &width, err))
        return false;
    if (MAX(width, 1) != MAX(datum->width, 1))
        return fail(err, ERROR_USER, "it has %d values for each position, but target_tokens has %d", MAX(width, 1),
                    MAX(datum->width, 1));
    struct destination to = {NULL, arena_new(state->arena, datum_target_count(datum), sizeof(float), err),
                             datum_targets_per_position(datum)};
    datum->inputs[input] = to.numbers;
    return to.numbers && read_values(entry->value, datum, &to, err);
}

static bool read_spans(struct parse_state *state, Wire__Span *const *wire, size_t count, struct span_list *out,
                       struct error *err)
{
    if (count == 0)
        return true;
    struct span *spans = arena_new(state->arena, count, sizeof *spans, err);
    *out = (struct span_list){count, spans};
    for (size_t i = 0; spans && i < count; i++) {
        bool is_sampled = wire[i]->kind_case == WIRE__SPAN__KIND_SAMPLED_TOKENS;
        if (!is_sampled && wire[i]->kind_case != WIRE__SPAN__KIND_PROMPT_TOKENS)
            return fail(err, ERROR_USER, "span %zu is of no known kind", i);
        const Wire__Range *range = is_sampled ? wire[i]->sampled_tokens : wire[i]->prompt_tokens;
        spans[i] = (struct span){range->sequence_id, is_sampled, range->offset, range->length};
    }
    return spans != NULL;
}

static bool read_datum_spans(struct parse_state *state, const Wire__Datum *wire, struct datum_spans *out,
                             struct error *err)
{
    if (!read_spans(state, wire->model_input_spans, wire->n_model_input_spans, &out->input, err))
        return fail_within(err, "model_input_spans");
    return read_spans(state, wire->loss_fn_input_spans, wire->n_loss_fn_input_spans, &out->targets, err) ||
           fail_within(err, "loss_fn_input_spans");
}

static bool read_datum(struct parse_state *state, const Wire__Datum *wire, struct datum *datum, struct error *err)
{
    if (wire->n_head_loss_fn_inputs > 0)
        return fail(err, ERROR_USER, "head_loss_fn_inputs is not supported by this server");
    struct model_input input;
    if (!chunks_read(wire->model_input, wire->n_model_input, &state->inputs, &input, err))
        return fail_within(err, "model_input");
    *datum = (struct datum){input.length, .tokens = input.tokens, .images = input.images};
    const Wire__Input *targets = find_targets(wire);
    if (!targets)
        return fail(err, ERROR_USER, "loss_fn_inputs lacks target_tokens");
    if (!read_targets(state, targets->value, datum, err))
        return fail_within(err, "target_tokens");
    for (size_t i = 0; i < wire->n_loss_fn_inputs; i++)
        if (wire->loss_fn_inputs[i] != targets && !read_loss_input(state, wire->loss_fn_inputs[i], datum, err))
            return fail_within(err, "%.100s", wire->loss_fn_inputs[i]->key);
    return true;
}

/* loss_fn_config_v2 repeats the settings of loss_fn_config, and can also hold text. */
static bool read_loss(const Wire__Training *wire, struct loss *loss, struct error *err)
{
    if (wire->n_head_losses > 0)
        return fail(err, ERROR_USER, "head_losses is not supported by this server");
    bool ok = loss_find(wire->loss_fn, loss, err);
    for (size_t i = 0; ok && i < wire->n_loss_fn_config; i++)
        ok = loss_set(loss, wire->loss_fn_config[i]->key, wire->loss_fn_config[i]->value, NULL, err);
    for (size_t i = 0; ok && i < wire->n_loss_fn_config_v2; i++) {
        const Wire__SettingValue *value = wire->loss_fn_config_v2[i]->value;
        bool is_number = value && value->kind_case == WIRE__SETTING_VALUE__KIND_NUMBER;
        bool is_text = value && value->kind_case == WIRE__SETTING_VALUE__KIND_TEXT;
        ok = loss_set(loss, wire->loss_fn_config_v2[i]->key, is_number ? value->number : NAN,
                      is_text ? value->text : NULL, err);
    }
    return ok;
}

static bool read_train_request(struct parse_state *state, const Wire__Training *wire, struct request *request,
                               struct error *err)
{
    struct train_request *training = &request->training;
    if (wire->n_data > TRAINING_MAX_DATUMS)
        return fail(err, ERROR_USER, "one request may have %d datums at most", TRAINING_MAX_DATUMS);
    if (count_values(wire) > MAX_VALUES)
        return fail(err, ERROR_USER,
                    "the tensors of one request may have %zu values at most: send fewer datums in each call",
                    MAX_VALUES);
    *training = (struct train_request){
        .forward_only = wire->forward_only,
        .datum_count = (int)wire->n_data,
        .datums = arena_new(state->arena, wire->n_data, sizeof *training->datums, err),
    };
    struct datum_spans *spans = arena_new(state->arena, wire->n_data, sizeof *spans, err);
    request->spans = spans;
    if (!training->datums || !spans || !read_loss(wire, &training->loss, err))
        return false;
    for (size_t i = 0; i < wire->n_data; i++)
        if (!read_datum(state, wire->data[i], &training->datums[i], err) ||
            !read_datum_spans(state, wire->data[i], &spans[i], err))
            return fail_within(err, "datum %zu", i);
    return true;
}

void training_read(struct training_body *body, const struct model_config *config, struct arena *arena)
{
    if (body->request.kind == REQUEST_REFUSED)
        return;
    struct error err;
    struct parse_state state = {arena, .allowed_targets = count_allowed_targets(body->message),
                                .inputs = {config, arena}};
    if (!read_train_request(&state, body->message, &body->request, &err))
        body->request = (struct request){REQUEST_REFUSED, .refusal = err};
    input_reader_free(&state.inputs);
}

bool training_parse(const struct buffer *bytes, struct arena *arena, struct training_body *out, struct error *err)
{
    struct parse_state state = {.arena = arena};
    ProtobufCAllocator allocator = {allocate_bounded, free_nothing, &state};
    const Wire__Training *wire = wire__training__unpack(&allocator, bytes->size, bytes->data);
    if (state.unpacked_bytes > MAX_UNPACKED_BYTES)
        return fail(err, ERROR_USER, "the body unpacks to more than %s: send fewer datums in each request",
                    text_size(MAX_UNPACKED_BYTES).text);
    if (state.out_of_memory)
        return fail(err, ERROR_SERVER, "out of memory: cannot parse the body");
    if (!wire || wire->seq_id < 0)
        return fail(err, ERROR_USER, "the body is not a ForwardBackwardRequest in protobuf");
    *out = training_body_of(wire);
    return true;
}
