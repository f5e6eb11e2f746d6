/* The Dimuon optimizer, whose rule docs/optimizers.md gives. Its state is the momentum. */
#pragma once

#include "model/lora/optimizer_kind.h"

extern const struct optimizer_kind dimuon_optimizer;
