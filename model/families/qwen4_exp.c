/* The preview of Qwen4 that was published as Qwen3.8-Flash-Next. It differs from qwen4_moe.c only in its names. */
#include "model/families/qwen4.h"

const struct family qwen4_exp_family = {
    .name = {"qwen4_exp_text", "Qwen4ExpForCausalLM"},
    .multimodal = {"qwen4_exp", "Qwen4ExpForConditionalGeneration"},
    .prefixes = {{"model.language_model.", ""}},
    .default_context_length = 32768,
    .read = qwen4_moe_read,
};
