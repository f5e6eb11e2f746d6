/* What the multimodal checkpoints share with Nemotron-H. */
#pragma once

#include "model/family.h"

bool nemotron_h_read(const json_t *json, struct model_config *config, struct error *err);
