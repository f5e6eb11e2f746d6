/* Describes a job's ranks and replicas in JSON, for tinkerd plan and tinkerd status. */
#pragma once

#include "launcher/placement/rank_placement.h"

#include <jansson.h>

/* Returns the report, which the caller releases with json_decref, or NULL if memory runs out. If `engine` is not
 * NULL, the report includes each replica's state. */
json_t *report_make(const struct rank_placement *placement, const struct options *options, struct engine *engine);
