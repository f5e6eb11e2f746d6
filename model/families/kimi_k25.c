/* The text model of Kimi K2.5 and K2.6, which is Kimi K2. The published files and transformers spell the architecture,
 * and the tensors' prefixes, in different ways: when transformers saves a model, it renames the text model's layers to
 * "blocks", as it does those of the vision tower. */
#include "model/families/deepseek_v3.h"

const struct family kimi_k25_family = {
    .name = {"kimi_k25", "KimiK25ForConditionalGeneration"},
    .multimodal = {"kimi_k25", "Kimi_K25ForConditionalGeneration"},
    .prefixes = {{"language_model.model.", "language_model.", "blocks."},
                 {"language_model.model.", "language_model."},
                 {"model.language_model.", ""}},
    .default_context_length = 4096,
    .read = deepseek_v3_read,
};
