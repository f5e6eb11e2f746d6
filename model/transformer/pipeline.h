/* Moves the residual stream, or its gradient, between neighbouring pipeline stages.
 *
 * Every rank of a stage has the whole tensor. Each sends only its part, to the rank in the same place of the other
 * stage, whose ranks then gather the parts. So the tensor crosses the network once, in fp32 and unchanged. */
#pragma once

#include "model/model.h"

enum neighbour { PREVIOUS_STAGE = -1, NEXT_STAGE = 1 };

/* Sends one whole tensor and receives another at the same time. Either is left out if it has no data, or if the stage
 * has no such neighbour. It is collective over the stage, and the neighbours must make the matching calls. */
void pipeline_exchange(const struct model *model, enum neighbour to, struct tensor sent, enum neighbour from,
                       struct tensor received);

static inline void pipeline_receive(const struct model *model, enum neighbour from, struct tensor received)
{
    pipeline_exchange(model, from, (struct tensor){0}, from, received);
}
