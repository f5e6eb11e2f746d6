/* Logs how far a long task on the weights has got, after every tenth of it or every few gibibytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct load_progress {
    const char *task; /* such as "loading" */
    bool is_silent;   /* another rank speaks for this one */
    size_t total, done, next_line;
    double start;
};

struct load_progress load_progress_start(const char *task, size_t total_bytes, bool is_silent);
void load_progress_add(struct load_progress *progress, size_t bytes);
