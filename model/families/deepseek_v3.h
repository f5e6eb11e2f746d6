/* DeepSeek-V3's `read` function, for the families that have its architecture under another name. */
#pragma once

#include "model/family.h"

bool deepseek_v3_read(const json_t *json, struct model_config *config, struct error *err);
