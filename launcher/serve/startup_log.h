/* Logs the summary of the job that is shown at start-up. The summary fits on one screen. */
#pragma once

#include "launcher/serve/rank.h"

/* `reports` holds each worker's first message to the head, indexed by rank. */
void startup_log_write(const struct rank *rank, const struct worker_report *reports);
