/* The start-up report, which fits one screen. */
#pragma once

#include "launcher/serve/rank.h"

/* `reports` are the workers', by rank. */
void startup_log_write(const struct rank *rank, const struct report *reports);
