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

/* Returns the index, as a real number, of the frequency that makes so many rotations over the original length. */
static double index_with_rotations(const struct rope_settings *rope, double rotations)
{
    return rope->size * log(rope->original_length / (rotations * 2 * M_PI)) / (2 * log((double)rope->base));
}

/* YaRN does the same, but interpolates by the frequency's index. It rounds as transformers does. */
static float scale_yarn(const struct rope_settings *rope, int index, float period)
{
    double first = index_with_rotations(rope, rope->high_factor), last = index_with_rotations(rope, rope->low_factor);
    first = fmax(rope->truncates ? floor(first) : first, 0);
    last = fmin(rope->truncates ? ceil(last) : last, rope->size - 1);
    float ramp = ((float)index - (float)first) / (float)(last == first ? 0.001 : last - first);
    float kept = 1 - fminf(fmaxf(ramp, 0), 1);
    return 1 / ((float)rope->factor * period) * (1 - kept) + 1 / period * kept;
}

void rope_frequencies(const struct rope_settings *rope, float *out)
{
    for (int i = 0; i < rope->size / 2; i++) {
        float period = powf(rope->base, (float)(2 * i) / (float)rope->size), frequency = 1 / period;
        out[i] = rope->scaling == ROPE_YARN     ? scale_yarn(rope, i, period)
                 : rope->scaling == ROPE_LLAMA3 ? scale_llama3(rope, frequency)
                 : rope->scaling == ROPE_LINEAR ? frequency / (float)rope->factor
                                                : frequency;
    }
}

static double yarn_mscale(double factor, double weight)
{
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

double rope_softmax_factor(const struct rope_settings *rope)
{
    double mscale = yarn_mscale(rope->factor, rope->mscale_all_dim);
    return mscale * mscale;
}

int rope_context_length(const struct rope_settings *rope)
{
    return rope->scaling == ROPE_YARN ? (int)fmin(round(rope->original_length * rope->factor), JSON_MAX_SIZE) : 0;
}

/* Reads a positive number. A zero counts as absent, and gives `fallback`, which may be 0. */
static bool read_optional(const json_t *json, const char *key, double fallback, double *out, struct error *err)
{
    const json_t *value = json_member(json, key);
    *out = fallback;
    return !value || (json_is_number(value) && json_number_value(value) == 0) ||
           json_read_positive(json, key, 0, out, err);
}

static bool read_yarn(const json_t *rope, int context_length, struct rope_settings *out, struct error *err)
{
    double mscale;
    if (out->base <= 1)
        return fail(err, ERROR_USER, "with YaRN, rope_theta must be more than 1");
    if (!json_read_positive(rope, "factor", context_length / out->original_length, &out->factor, err) ||
        !read_optional(rope, "beta_slow", 1, &out->low_factor, err) ||
        !read_optional(rope, "beta_fast", 32, &out->high_factor, err) ||
        !read_optional(rope, "mscale", 0, &mscale, err) || !json_read_flag(rope, "truncate", &out->truncates, err))
        return false;
    out->truncates = out->truncates || !json_object_get(rope, "truncate");
    double attention_factor = mscale > 0 && out->mscale_all_dim > 0
                                  ? yarn_mscale(out->factor, mscale) / yarn_mscale(out->factor, out->mscale_all_dim)
                                  : yarn_mscale(out->factor, 1);
    return json_read_positive(rope, "attention_factor", attention_factor, &out->attention_factor, err);
}

/* `rope` is the part of the config `json` that has RoPE's parameters. */
static bool read_scaling(const json_t *json, const json_t *rope, int context_length, struct rope_settings *out,
                         struct error *err)
{
    static const char *const names[] = {
        [ROPE_UNSCALED] = "default", [ROPE_LINEAR] = "linear", [ROPE_LLAMA3] = "llama3", [ROPE_YARN] = "yarn"};
    const char *type = json_text_member(rope, "rope_type", "type"), *original = "original_max_position_embeddings";
    for (out->scaling = ROPE_UNSCALED; type && !text_equal(type, names[out->scaling]); out->scaling++)
        if (out->scaling == ROPE_YARN)
            return fail(err, ERROR_USER, "the RoPE type %s is not supported; these are: default, linear, llama3, yarn",
                        type);
    if (out->scaling == ROPE_UNSCALED)
        return true;
    if (!read_optional(rope, "mscale_all_dim", 0, &out->mscale_all_dim, err))
        return false;
    if (out->scaling == ROPE_LINEAR)
        return json_read_positive(rope, "factor", 0, &out->factor, err);
    if (!json_read_positive(json_member(json, original) ? json : rope, original, context_length, &out->original_length,
                            err))
        return false;
    if (out->scaling == ROPE_YARN)
        return read_yarn(rope, context_length, out, err);
    return json_read_positive(rope, "factor", 0, &out->factor, err) &&
           json_read_positive(rope, "low_freq_factor", 0, &out->low_factor, err) &&
           json_read_positive(rope, "high_freq_factor", 0, &out->high_factor, err);
}

/* Refuses parameters in which the keys would not be found, since they would pass for plain RoPE. */
static bool check_parameters(json_t *rope, const char *name, struct error *err)
{
    const char *key;
    const json_t *value;
    json_object_foreach (rope, key, value)
        if (json_is_object(value) && text_ends_with(key, "_attention"))
            return fail(err, ERROR_USER, "%s: a RoPE of its own for %s is not supported in this family", name, key);
    return !rope || json_is_object(rope) || fail(err, ERROR_USER, "%s must be an object", name);
}

static const char *parameters_key(const json_t *json)
{
    const json_t *older = json_member(json, "rope_scaling");
    bool has_older = json_is_object(older) ? json_object_size(older) > 0 : older && !json_is_false(older);
    return has_older ? "rope_scaling" : "rope_parameters";
}

const json_t *rope_parameters(const json_t *json)
{
    return json_member(json, parameters_key(json));
}

bool rope_read(const json_t *json, struct rope_defaults defaults, int head_size, int context_length,
               struct rope_settings *out, struct error *err)
{
    const char *name = parameters_key(json);
    const json_t *rope = json_member(json, name) ? json_member(json, name) : defaults.parameters;
    double base, fraction;
    if (!check_parameters(json_member(json, name), name, err) ||
        !json_read_positive(json, "rope_theta", defaults.base > 0 ? defaults.base : 10000, &base, err) ||
        !json_read_positive(json_member(json, "rope_parameters"), "rope_theta", base, &base, err) ||
        !json_read_positive(rope, "rope_theta", base, &base, err) ||
        !json_read_positive(json, "partial_rotary_factor", defaults.fraction > 0 ? defaults.fraction : 1, &fraction,
                            err) ||
        !json_read_positive(rope, "partial_rotary_factor", fraction, &fraction, err))
        return false;
    *out = (struct rope_settings){(int)(head_size * fmin(fraction, 1)), (float)base};
    if ((fraction != 1 && defaults.fraction == 0) || fraction > 1 || out->size < 2 || out->size % 2 != 0)
        return fail(err, ERROR_USER, "partial_rotary_factor %g is not supported", fraction);
    return read_scaling(json, rope, context_length, out, err);
}
