#include "model/files/load_progress.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"

#define MAX_STEP (8 * GIB)
#define MIN_SHOWN_TOTAL GIB /* a smaller task takes a moment, and is logged only for debugging */

static size_t step_of(size_t total)
{
    return MIN(total / 10, MAX_STEP);
}

struct load_progress load_progress_start(const char *task, size_t total_bytes, bool is_silent)
{
    return (struct load_progress){task, is_silent, total_bytes, 0, step_of(total_bytes), clock_now()};
}

void load_progress_add(struct load_progress *progress, size_t bytes)
{
    progress->done += bytes;
    if (progress->is_silent || bytes == 0 || progress->done < MIN(progress->next_line, progress->total))
        return;
    progress->next_line = progress->done + step_of(progress->total);
    double done = (double)progress->done, total = (double)progress->total;
    char line[160];
    text_format(line, sizeof line, "%s the weights: %s of %s (%.0f%%), at %s/s", progress->task, text_size(done).text,
                text_size(total).text, 100 * done / total,
                text_size(done / MAX(clock_now() - progress->start, 1e-6)).text);
    if (progress->total >= MIN_SHOWN_TOTAL)
        log_info("%s", line);
    else
        log_debug("%s", line);
}
