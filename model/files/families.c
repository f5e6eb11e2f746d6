#include "model/files/families.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/files/json_file.h"

#define QWEN3 .head_norms = true, .obeys_attention_bias = true, .default_context_length = 32768
#define QWEN3_5                                                                                                      \
    QWEN3, .zero_centered_norms = true, .gated_attention = true, .has_delta_layers = true, .default_head_size = 256, \
           .rotary_fraction = 0.25

static const struct family families[] = {
    {"llama", "LlamaForCausalLM", .obeys_attention_bias = true, .obeys_mlp_bias = true, .default_context_length = 2048},
    {"qwen2", "Qwen2ForCausalLM", .qkv_bias = true, .default_key_heads = 32, .default_context_length = 32768},
    {"qwen3", "Qwen3ForCausalLM", QWEN3, .default_key_heads = 32, .default_head_size = 128},
    {"qwen3_moe", "Qwen3MoeForCausalLM", QWEN3, .default_key_heads = 4, .has_experts = true},
    {"qwen3_5_text", "Qwen3_5ForCausalLM", "qwen3_5", "Qwen3_5ForConditionalGeneration", QWEN3_5,
     .default_key_heads = 4},
    {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", QWEN3_5,
     .default_key_heads = 2, .has_experts = true, .has_shared_expert = true},
};

static bool allows(const char *given, const char *plain, const char *multimodal)
{
    return !given || text_equal(given, plain) || text_equal(given, multimodal);
}

const struct family *family_find(const json_t *json, struct error *err)
{
    const char *type = json_text_member(json, "model_type", NULL);
    const char *architecture = json_string_value(json_array_get(json_member(json, "architectures"), 0));
    char known[512] = "";
    for (const struct family *family = families; family < families + COUNT_OF(families); family++) {
        if ((type || architecture) && allows(type, family->name, family->multimodal_name) &&
            allows(architecture, family->architecture, family->multimodal_architecture))
            return family;
        text_append(known, sizeof known, "%s%s", known[0] ? ", " : "", family->architecture);
        if (family->multimodal_architecture)
            text_append(known, sizeof known, ", %s", family->multimodal_architecture);
    }
    error_set(err, ERROR_USER, "the architecture %s (model_type %s) is not supported; these are: %s",
              architecture ? architecture : "without a name", type ? type : "missing", known);
    return NULL;
}
