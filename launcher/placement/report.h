/* A job's ranks and replicas, for tinkerd plan and tinkerd status. */
#pragma once

#include "launcher/placement/seating.h"

#include <jansson.h>

/* With an engine, it adds what only a running job has. NULL if memory runs out. */
json_t *report_make(const struct seating *seating, const struct options *options, struct engine *engine);

/* As JSON, or as tables. */
void report_print(const json_t *report, bool as_json);

/* Such as "0-3,8", for a list of numbers or of strings. */
struct list_text {
    char text[160];
};
struct list_text report_list(const json_t *list);
