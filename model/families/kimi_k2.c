/* Kimi K2 and K2 Thinking, which are DeepSeek-V3 in all but their model_type. */
#include "model/families/deepseek_v3.h"

const struct family kimi_k2_family = {
    {"kimi_k2", "DeepseekV3ForCausalLM"}, .default_context_length = 4096, deepseek_v3_read};
