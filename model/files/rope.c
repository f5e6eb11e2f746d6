#include "model/files/rope.h"

#include "base/json.h"
#include "base/text.h"
#include "model/files/json_file.h"

#include <math.h>

/* Llama 3 divides the low frequencies by `factor`, leaves the high ones, and interpolates between them. */
static bool scale_llama3(const json_t *rope, struct model_config *config, struct error *err)
{
    double factor, low, high, original;
    if (!json_read_positive(rope, "factor", 0, &factor, err) ||
        !json_read_positive(rope, "low_freq_factor", 0, &low, err) ||
        !json_read_positive(rope, "high_freq_factor", 0, &high, err) ||
        !json_read_positive(rope, "original_max_position_embeddings", config->context_length, &original, err))
        return false;
    for (int i = 0; i < config->rope_size / 2; i++) {
        double frequency = config->rope_frequencies[i], rotations = original * frequency / (2 * M_PI);
        double kept = rotations >= high ? 1 : rotations <= low ? 0 : (rotations - low) / (high - low);
        config->rope_frequencies[i] = (float)(frequency * (kept + (1 - kept) / factor));
    }
    return true;
}

static bool scale_linear(const json_t *rope, struct model_config *config, struct error *err)
{
    double factor;
    if (!json_read_positive(rope, "factor", 0, &factor, err))
        return false;
    for (int i = 0; i < config->rope_size / 2; i++)
        config->rope_frequencies[i] /= (float)factor;
    return true;
}

bool rope_read(const json_t *json, double default_fraction, struct model_config *config, struct error *err)
{
    const json_t *rope = json_member(json, "rope_scaling");
    if (!rope)
        rope = json_member(json, "rope_parameters");
    double base, fraction;
    if (!json_read_positive(json, "rope_theta", 10000, &base, err) ||
        !json_read_positive(json_member(json, "rope_parameters"), "rope_theta", base, &base, err) ||
        !json_read_positive(rope, "rope_theta", base, &base, err) ||
        !json_read_positive(json, "partial_rotary_factor", default_fraction, &fraction, err) ||
        !json_read_positive(rope, "partial_rotary_factor", fraction, &fraction, err))
        return false;
    config->rope_size = (int)(config->head_size * fmin(fraction, 1));
    if ((fraction != 1 && default_fraction == 1) || fraction > 1 || config->rope_size < 2 || config->rope_size % 2 != 0)
        return fail(err, ERROR_USER, "partial_rotary_factor %g is not supported", fraction);
    for (int i = 0; i < config->rope_size / 2; i++)
        config->rope_frequencies[i] = 1 / powf((float)base, (float)(2 * i) / (float)config->rope_size);

    const char *type = json_text_member(rope, "rope_type", "type");
    if (text_equal(type, "llama3"))
        return scale_llama3(rope, config, err);
    if (text_equal(type, "linear"))
        return scale_linear(rope, config, err);
    return !type || text_equal(type, "default") ||
           fail(err, ERROR_USER, "the RoPE type %s is not supported; these are: default, linear, llama3", type);
}
