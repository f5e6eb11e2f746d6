/* What is going on, as JSON. */
#pragma once

#include "engine/head/watching/activity.h"

#include <jansson.h>

/* Adds to the job's ranks and replicas, and takes ownership of it. NULL if memory runs out. */
json_t *activity_json(json_t *job, const struct activity *activity, bool with_curves);
