/* Reads the settings of Qwen3.5's vision model and of its image processor, with the defaults that transformers has. */
#pragma once

#include "model/config.h"

#define PROCESSOR_CONFIG "processor_config.json"
#define IMAGE_PROCESSOR_CONFIG "preprocessor_config.json"

/* Fills in `out` for the text model `config`, or fails and names the file and the setting at fault. If the folder has
 * no image processor and `assumes_processor` is set, it takes that of the published models. */
bool vision_settings_read(const char *directory, const struct model_config *config, bool assumes_processor,
                          struct vision_config *out, struct error *err);
