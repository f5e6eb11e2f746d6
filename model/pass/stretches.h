/* A batch's segments as a recurrence sees them: cut where a child branches off, which is where a state must be kept. */
#pragma once

#include "model/pass/carver.h"
#include "model/pass/pass.h"

/* Without memory to carve, only the number of slots is filled in. */
struct recurrence stretches_make(const struct batch *batch, struct carver *host);
