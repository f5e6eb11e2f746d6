/* Reads how a model's weights are quantized, and refuses by name every method and variant that has no format in
 * kernels/format.h. It needs no weight file, so a refusal comes before the download. */
#pragma once

#include "model/config.h"

#include <jansson.h>

/* Where NVIDIA's ModelOpt declares its formats, instead of in config.json. */
#define MODELOPT_CONFIG "hf_quant_config.json"

/* Sets the `quantization` of a config that has its blocks, from the whole of config.json or its text model's part. */
bool quantization_read(const json_t *whole, const json_t *text, struct model_config *config, struct error *err);

/* Fails if the folder has a MODELOPT_CONFIG that quantizes weights, and not only the KV cache. */
bool quantization_refuse_modelopt(const char *directory, struct error *err);
