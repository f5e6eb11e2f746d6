/* Describes in JSON where the memory of each group's workers goes, for tinkerd plan. docs/sizing.md lists the keys. */
#pragma once

#include "launcher/placement/rank_placement.h"

#include <jansson.h>

/* Adds the list "memory" to a report (report.h), and adds to its warnings. The placement must have its memory budgets,
 * and the `device` of every group that has GPUs must be "cuda". `configs` is by group.
 *
 * It fails if a model does not fit on GPUs of --gpu-memory, or without that option on GPUs of any size. The report is
 * then complete nevertheless. */
bool memory_report_add(json_t *report, const struct rank_placement *placement, const struct options *options,
                       const struct model_config *configs, int gpus_per_host, struct error *err);
