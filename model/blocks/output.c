#include "model/blocks/output.h"

#include "model/blocks/norm.h"

void output_add(struct model_config *config, const char *norm_module)
{
    config_add_block(config, &norm_block, norm_module, NULL, config_output_layer(config));
    config_add_block(config, &output_block, "lm_head", NULL, config_output_layer(config));
}

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    (void)settings;
    out->tensors[OUTPUT_HEAD] = column_parallel("", LORA_UNEMBED, config->vocab_size, config->hidden_size,
                                                split_range(split, config->vocab_size));
    out->tensors[OUTPUT_HEAD].fp32_output = true;
}

const struct block_kind output_block = {
    .name = "output",
    .first_tensor_id = 22,
    .settings = (const struct setting[]){{0}},
    .describe = describe,
};
