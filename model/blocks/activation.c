#include "model/blocks/activation.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"

static const struct {
    const char *name;
    enum activation_kind kind;
} names[] = {
    {"silu", ACTIVATION_SWIGLU},    {"swish", ACTIVATION_SWIGLU},       {"gelu_pytorch_tanh", ACTIVATION_GEGLU},
    {"gelu_new", ACTIVATION_GEGLU}, {"relu2", ACTIVATION_SQUARED_RELU},
};

bool activation_read(const json_t *json, const char *key, enum activation_kind fallback,
                     struct activation_function *out, struct error *err)
{
    const char *name = json_string_value(json_member(json, key));
    *out = (struct activation_function){fallback};
    if (!name)
        return !json_member(json, key) || fail(err, ERROR_USER, "%s must be a string", key);
    bool gated = activation_is_gated(*out);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        out->kind = names[i].kind;
        if (text_equal(name, names[i].name) && activation_is_gated(*out) == gated)
            return true;
    }
    return fail(err, ERROR_USER, "%s %s is not supported", key, name);
}
