/* The server's status as JSON, for /status and /metrics. */
#pragma once

#include "engine/head/monitoring/activity.h"

#include <jansson.h>

/* Adds the tenants and runs of `activity` to `job`, an object that describes the ranks and replicas, and returns it.
 * Takes ownership of `job`. Returns NULL if memory runs out. */
json_t *status_json(json_t *job, const struct activity *activity, bool with_curves);
