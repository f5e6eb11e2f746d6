/* AdamW as PyTorch defines it, with clipping by the global norm. Its state is Adam's first and second moments. */
#pragma once

#include "model/lora/optimizer_kind.h"

extern const struct optimizer_kind adamw_optimizer;
