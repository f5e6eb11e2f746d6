/* An adapter as PEFT stores it: a config, and each factor as a named tensor. A is [rank][inputs] and B is
 * [outputs][rank], and the scale is in neither. */
#pragma once

#include "base/buffer.h"
#include "model/files/safetensors.h"
#include "model/lora/adapter.h"

#define PEFT_CONFIG "adapter_config.json"
#define PEFT_WEIGHTS "adapter_model.safetensors"

/* Zeroed, it stands before the first. */
struct peft_factor {
    int index;
    char name[128];
    int copies; /* for experts, the first of three dimensions; otherwise 0 */
    int rows, columns;
    bool is_b; /* which the adapter holds transposed */
};

static inline size_t peft_factor_floats(const struct peft_factor *factor)
{
    return (size_t)(factor->copies ? factor->copies : 1) * (size_t)factor->rows * (size_t)factor->columns;
}

/* In the order in which the adapter holds them. Returns false after the last. */
bool peft_next_factor(const struct model_config *model, const struct lora_config *lora, struct peft_factor *factor);

/* For free(). */
char *peft_config_text(const struct model_config *model, const struct lora_config *lora, const char *base_model,
                       struct error *err);

/* Appends what comes before the factors in a safetensors file that has them in that order, as fp32. */
bool peft_header(const struct model_config *model, const struct lora_config *lora, struct buffer *out,
                 struct error *err);

/* From the adapter's layout to PEFT's. */
void peft_export_factor(const struct peft_factor *factor, const float *parameters, void *out);

/* Checks a config against `lora`, and gives what each B must be multiplied by to make up for another alpha. */
bool peft_read_config(const char *directory, const struct lora_config *lora, float *scale, struct error *err);
bool peft_import_factor(const struct safetensors *file, const struct peft_factor *factor, float scale,
                        float *parameters, struct error *err);
