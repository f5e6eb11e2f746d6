/* A job's ranks and replicas, for tinkerd plan and tinkerd status. */
#pragma once

#include "launcher/placement/rank_placement.h"

#include <jansson.h>

/* With an engine, it adds what only a running job has. NULL if memory runs out. */
json_t *report_make(const struct rank_placement *placement, const struct options *options, struct engine *engine);
