/* A training request, piece by piece on the replicas. */
#pragma once

#include "engine/head/state.h"

/* Each replica has one piece at a time, so samples and other runs get their turn in between. After a failure, or if
 * the server is stopping, some pieces may have added to the gradient. */
bool dispatch_training(struct run *run, const struct training *training, struct arena *arena, struct trained *out,
                       struct error *err);
