#include "engine/head/sampling/sample_queue.h"

#include "model/sample/decoder.h"

#include <stdlib.h>

/* One tenant's samples in a queue. It is freed with the last of them. */
struct tenant_samples {
    TAILQ_ENTRY(tenant_samples) link;
    struct sample_queue *queue;
    const struct tenant *tenant;
    struct pending_sample_list waiting;
    int running_sequences;
};

static int64_t tokens_of(const struct pending_sample *pending)
{
    const struct sampling_params *sampling = &pending->item.request.sampling;
    return sampling->prompt_length + (int64_t)sampling->completion_count * sampling->max_tokens;
}

void sample_queue_init(struct sample_queue *queue)
{
    *queue = (struct sample_queue){TAILQ_HEAD_INITIALIZER(queue->tenants), TAILQ_HEAD_INITIALIZER(queue->running)};
}

bool sample_queue_add(struct sample_queue *queue, struct pending_sample *pending, struct error *err)
{
    struct tenant_samples *samples = TAILQ_FIRST(&queue->tenants);
    while (samples && samples->tenant != pending->tenant)
        samples = TAILQ_NEXT(samples, link);
    if (!samples) {
        samples = memory_new(1, sizeof *samples, err);
        if (!samples)
            return false;
        *samples = (struct tenant_samples){.queue = queue, pending->tenant, TAILQ_HEAD_INITIALIZER(samples->waiting)};
        TAILQ_INSERT_TAIL(&queue->tenants, samples, link);
    }
    TAILQ_INSERT_TAIL(&samples->waiting, pending, link);
    pending->state = SAMPLE_QUEUED;
    pending->queued_with = samples;
    queue->tokens += tokens_of(pending);
    return true;
}

/* A command starts only so many samples, so the tenant with the fewest running sequences goes first. */
struct pending_sample *sample_queue_next(const struct sample_queue *queue, int stages)
{
    struct pending_sample *next = NULL;
    int fewest = DECODER_MAX_STEP_SEQUENCES * stages;
    for (const struct tenant_samples *samples = TAILQ_FIRST(&queue->tenants); samples;
         samples = TAILQ_NEXT(samples, link)) {
        if (!TAILQ_EMPTY(&samples->waiting) && samples->running_sequences < fewest) {
            next = TAILQ_FIRST(&samples->waiting);
            fewest = samples->running_sequences;
        }
    }
    const struct pending_sample *first = TAILQ_FIRST(&queue->running);
    return next && first && MAX(first->crashes, next->crashes) >= SUSPECT_CRASHES ? NULL : next;
}

void sample_queue_start(struct pending_sample *pending)
{
    struct tenant_samples *samples = pending->queued_with;
    TAILQ_REMOVE(&samples->waiting, pending, link);
    TAILQ_INSERT_TAIL(&samples->queue->running, pending, link);
    pending->state = SAMPLE_RUNNING;
    samples->queue->running_count++;
    samples->running_sequences += pending->item.request.sampling.completion_count;
}

static void stop_running(struct pending_sample *pending)
{
    struct tenant_samples *samples = pending->queued_with;
    TAILQ_REMOVE(&samples->queue->running, pending, link);
    samples->queue->running_count--;
    samples->running_sequences -= pending->item.request.sampling.completion_count;
}

void sample_queue_undo_start(struct pending_sample *pending)
{
    stop_running(pending);
    TAILQ_INSERT_HEAD(&pending->queued_with->waiting, pending, link);
    pending->state = SAMPLE_QUEUED;
}

void sample_queue_remove(struct pending_sample *pending)
{
    struct tenant_samples *samples = pending->queued_with;
    struct sample_queue *queue = samples->queue;
    if (pending->state == SAMPLE_RUNNING)
        stop_running(pending);
    else
        TAILQ_REMOVE(&samples->waiting, pending, link);
    pending->queued_with = NULL;
    queue->tokens -= tokens_of(pending);
    if (samples->running_sequences == 0 && TAILQ_EMPTY(&samples->waiting)) {
        TAILQ_REMOVE(&queue->tenants, samples, link);
        free(samples);
    }
}

void sample_queue_take_all(struct sample_queue *queue, struct pending_sample_list *out)
{
    TAILQ_CONCAT(out, &queue->running, link);
    for (struct tenant_samples *samples = TAILQ_FIRST(&queue->tenants), *next; samples; samples = next) {
        next = TAILQ_NEXT(samples, link);
        TAILQ_CONCAT(out, &samples->waiting, link);
        free(samples);
    }
    sample_queue_init(queue);
}
