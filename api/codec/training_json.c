/* Converts the JSON body of forward and forward_backward to the protobuf message that newer SDKs send, so that
 * training.c validates both forms. */
#include "api/codec/chunks.h"
#include "api/codec/fields.h"
#include "api/codec/training.h"
#include "base/json.h"
#include "base/text.h"

#include <math.h>

struct converter {
    struct arena *arena;
    struct error *err;
};

static void *allocate(const struct converter *converter, size_t count, size_t size)
{
    return arena_new(converter->arena, count, size, converter->err);
}

/* Converts a JSON list to raw elements of `dtype`, which is float32 or int64. A float that is not a number becomes NaN,
 * so that the later checks refuse it and report its position. */
static bool convert_list(const struct converter *converter, const json_t *list, Wire__Dtype dtype,
                         ProtobufCBinaryData *out)
{
    out->len = json_array_size(list) * (dtype == WIRE__DTYPE__INT64 ? 8 : 4);
    out->data = allocate(converter, out->len, 1);
    for (size_t i = 0; out->data && i < json_array_size(list); i++) {
        const json_t *element = json_array_get(list, i);
        if (dtype == WIRE__DTYPE__FLOAT32)
            ((float *)out->data)[i] = json_is_number(element) ? (float)json_number_value(element) : NAN;
        else if (!json_is_integer(element))
            return fail(converter->err, ERROR_USER, "the value at position %zu is not a whole number", i);
        else
            ((int64_t *)out->data)[i] = json_integer_value(element);
    }
    return out->data != NULL;
}

static bool convert_tensor(const struct converter *converter, const json_t *json, Wire__Tensor *tensor,
                           Wire__Sparse *sparse)
{
    const json_t *data = json_member(json, "data"), *starts = json_member(json, "sparse_crow_indices");
    ProtobufCBinaryData shape;
    wire__tensor__init(tensor);
    wire__sparse__init(sparse);
    tensor->dtype =
        text_equal(json_string_value(json_member(json, "dtype")), "int64") ? WIRE__DTYPE__INT64 : WIRE__DTYPE__FLOAT32;
    if (!convert_list(converter, json_member(json, "shape"), WIRE__DTYPE__INT64, &shape))
        return false;
    tensor->shape = (int64_t *)shape.data;
    tensor->n_shape = shape.len / sizeof(int64_t);
    tensor->layout_case = starts ? WIRE__TENSOR__LAYOUT_SPARSE : WIRE__TENSOR__LAYOUT_DENSE;
    if (!starts)
        return convert_list(converter, data, tensor->dtype, &tensor->dense);
    tensor->sparse = sparse;
    return convert_list(converter, data, tensor->dtype, &sparse->values) &&
           convert_list(converter, starts, WIRE__DTYPE__INT64, &sparse->row_starts) &&
           convert_list(converter, json_member(json, "sparse_col_indices"), WIRE__DTYPE__INT64, &sparse->columns);
}

static bool convert_datum(const struct converter *converter, const json_t *json, Wire__Datum *datum)
{
    json_t *inputs = json_member(json, "loss_fn_inputs"), *value;
    const char *key;
    wire__datum__init(datum);
    datum->loss_fn_inputs = allocate(converter, json_object_size(inputs), sizeof(Wire__Input *));
    if (!datum->loss_fn_inputs || !chunks_from_json(json_member(json, "model_input"), converter->arena,
                                                    &datum->model_input, &datum->n_model_input, converter->err))
        return fail_within(converter->err, "model_input");
    json_object_foreach (inputs, key, value) {
        struct {
            Wire__Input input;
            Wire__Tensor tensor;
            Wire__Sparse sparse;
        } *parts = allocate(converter, 1, sizeof *parts);
        if (!parts || !convert_tensor(converter, value, &parts->tensor, &parts->sparse))
            return fail_within(converter->err, "%.100s", key);
        wire__input__init(&parts->input);
        parts->input.key = (char *)key;
        parts->input.value = &parts->tensor;
        datum->loss_fn_inputs[datum->n_loss_fn_inputs++] = &parts->input;
    }
    return true;
}

static bool convert_request(const struct converter *converter, const json_t *input, Wire__Training *wire)
{
    json_t *data = json_member(input, "data"), *config = json_member(input, "loss_fn_config"), *value;
    if (json_array_size(data) > TRAINING_MAX_DATUMS)
        return fail(converter->err, ERROR_USER, "one request may have %d datums at most", TRAINING_MAX_DATUMS);
    Wire__Datum *datums = allocate(converter, json_array_size(data), sizeof *datums);
    Wire__Number *numbers = allocate(converter, json_object_size(config), sizeof *numbers);
    wire->data = allocate(converter, json_array_size(data), sizeof(Wire__Datum *));
    wire->loss_fn_config = allocate(converter, json_object_size(config), sizeof(Wire__Number *));
    if (!datums || !numbers || !wire->data || !wire->loss_fn_config ||
        !field_text(input, "loss_fn", (const char **)&wire->loss_fn, converter->err))
        return false;
    const char *key;
    json_object_foreach (config, key, value) {
        wire__number__init(numbers);
        numbers->key = (char *)key;
        numbers->value = json_is_number(value) ? json_number_value(value) : NAN;
        wire->loss_fn_config[wire->n_loss_fn_config++] = numbers++;
    }
    for (; wire->n_data < json_array_size(data); wire->data[wire->n_data++] = datums++)
        if (!convert_datum(converter, json_array_get(data, wire->n_data), datums))
            return fail_within(converter->err, "datum %zu", wire->n_data);
    return true;
}

bool training_parse_json(const json_t *body, bool forward_only, struct arena *arena, struct training_body *out,
                         struct error *err)
{
    Wire__Training *wire = arena_new(arena, 1, sizeof *wire, err);
    if (!wire)
        return false;
    wire__training__init(wire);
    wire->forward_only = forward_only;
    if (!field_require(body, "model_id", err) || !field_text(body, "model_id", (const char **)&wire->model_id, err) ||
        !field_int(body, "seq_id", 0, INT32_MAX, &wire->seq_id, err))
        return false;
    *out = training_body_of(wire);
    if (!convert_request(&(struct converter){arena, err},
                         json_member(body, forward_only ? "forward_input" : "forward_backward_input"), wire))
        out->request = (struct request){REQUEST_REFUSED, .refusal = *err};
    return true;
}
