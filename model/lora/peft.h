/* Converts adapters to and from the format of Hugging Face's PEFT: a JSON config, and each factor as a named tensor.
 * There A is [LoRA rank][inputs] and B is [outputs][LoRA rank], and neither includes the scale alpha / rank. */
#pragma once

#include "base/buffer.h"
#include "model/files/safetensors.h"
#include "model/lora/adapter.h"

#define PEFT_CONFIG "adapter_config.json"
#define PEFT_WEIGHTS "adapter_model.safetensors"

/* One factor as PEFT stores it. It is also the iterator of peft_next_factor, and is zeroed to start. */
struct peft_factor {
    int layer, block, index; /* of its projection: see struct tensor_cursor */
    char name[128];
    int copies; /* for experts, the first of three dimensions; otherwise 0 */
    int rows, columns;
    bool is_b; /* the factor is B, which the adapter stores transposed */
};

static inline size_t peft_factor_floats(const struct peft_factor *factor)
{
    return (size_t)(factor->copies ? factor->copies : 1) * (size_t)factor->rows * (size_t)factor->columns;
}

/* Advances to the next factor in the order of an adapter file (layout.h). Returns false after the last. */
bool peft_next_factor(const struct model_config *model, const struct lora_config *lora, struct peft_factor *factor);

/* Returns the text of adapter_config.json, which the caller frees, or NULL on failure. */
char *peft_config_text(const struct model_config *model, const struct lora_config *lora, const char *base_model,
                       struct error *err);

/* Appends the header of a safetensors file that holds the factors as fp32, in the order of peft_next_factor. */
bool peft_header(const struct model_config *model, const struct lora_config *lora, struct buffer *out,
                 struct error *err);

/* Copies one factor from the adapter's layout at `parameters` to PEFT's layout at `out`, which need not be aligned. */
void peft_export_factor(const struct peft_factor *factor, const float *parameters, void *out);

/* Checks the directory's adapter_config.json against `lora`. Sets `scale` to what each B must be multiplied by to make
 * up for a lora_alpha other than LORA_ALPHA. */
bool peft_read_config(const char *directory, const struct lora_config *lora, float *scale, struct error *err);

/* Reads one factor from the file into the adapter's layout at `parameters`, and multiplies a B by `scale`. Fails if the
 * tensor is missing, has another shape or is not finite. */
bool peft_import_factor(const struct safetensors *file, const struct peft_factor *factor, float scale,
                        float *parameters, struct error *err);
