#include "model/rope.h"

#include "base/json.h"
#include "base/text.h"
#include "model/json_file.h"

#include <math.h>

/* Llama 3 divides the low frequencies by `factor`, leaves the high ones, and interpolates between them. */
static float scale_llama3(const struct rope_settings *rope, double frequency)
{
    double rotations = rope->original_length * frequency / (2 * M_PI), low = rope->low_factor, high = rope->high_factor;
    double kept = rotations >= high ? 1 : rotations <= low ? 0 : (rotations - low) / (high - low);
    return (float)(frequency * (kept + (1 - kept) / rope->factor));
}

void rope_frequencies(const struct rope_settings *rope, float *out)
{
    for (int i = 0; i < rope->size / 2; i++) {
        float frequency = 1 / powf(rope->base, (float)(2 * i) / (float)rope->size);
        out[i] = rope->scaling == ROPE_LLAMA3   ? scale_llama3(rope, frequency)
                 : rope->scaling == ROPE_LINEAR ? frequency / (float)rope->factor
                                                : frequency;
    }
}

static bool read_scaling(const json_t *json, int context_length, struct rope_settings *out, struct error *err)
{
    const char *type = json_text_member(json, "rope_type", "type");
    if (!type || text_equal(type, "default"))
        return true;
    if (!text_equal(type, "linear") && !text_equal(type, "llama3"))
        return fail(err, ERROR_USER, "the RoPE type %s is not supported; these are: default, linear, llama3", type);
    out->scaling = text_equal(type, "linear") ? ROPE_LINEAR : ROPE_LLAMA3;
    return json_read_positive(json, "factor", 0, &out->factor, err) &&
           (out->scaling == ROPE_LINEAR ||
            (json_read_positive(json, "low_freq_factor", 0, &out->low_factor, err) &&
             json_read_positive(json, "high_freq_factor", 0, &out->high_factor, err) &&
             json_read_positive(json, "original_max_position_embeddings", context_length, &out->original_length, err)));
}

bool rope_read(const json_t *json, struct rope_defaults defaults, int head_size, int context_length,
               struct rope_settings *out, struct error *err)
{
    const json_t *rope = json_member(json, "rope_scaling");
    if (!rope)
        rope = json_member(json, "rope_parameters");
    double base, fraction;
    if (!json_read_positive(json, "rope_theta", defaults.base > 0 ? defaults.base : 10000, &base, err) ||
        !json_read_positive(json_member(json, "rope_parameters"), "rope_theta", base, &base, err) ||
        !json_read_positive(rope, "rope_theta", base, &base, err) ||
        !json_read_positive(json, "partial_rotary_factor", defaults.fraction > 0 ? defaults.fraction : 1, &fraction,
                            err) ||
        !json_read_positive(rope, "partial_rotary_factor", fraction, &fraction, err))
        return false;
    *out = (struct rope_settings){(int)(head_size * fmin(fraction, 1)), (float)base};
    if ((fraction != 1 && defaults.fraction == 0) || fraction > 1 || out->size < 2 || out->size % 2 != 0)
        return fail(err, ERROR_USER, "partial_rotary_factor %g is not supported", fraction);
    return read_scaling(rope, context_length, out, err);
}
