#include "model/sample/job_queues.h"

#include <stdlib.h>

bool job_queues_add(struct job_queues *queues, struct decode_job *job, uint64_t tenant, struct error *err)
{
    struct job_queue *queue = TAILQ_FIRST(&queues->list);
    while (queue && queue->tenant != tenant)
        queue = TAILQ_NEXT(queue, link);
    if (!queue) {
        queue = memory_new(1, sizeof *queue, err);
        if (!queue)
            return false;
        queue->tenant = tenant;
        TAILQ_INIT(&queue->jobs);
        TAILQ_INSERT_TAIL(&queues->list, queue, link);
        queues->count++;
    }
    job->queue = queue;
    TAILQ_INSERT_TAIL(&queue->jobs, job, link);
    return true;
}

void job_queues_remove(struct job_queues *queues, struct decode_job *job)
{
    struct job_queue *queue = job->queue;
    TAILQ_REMOVE(&queue->jobs, job, link);
    job->queue = NULL;
    if (queue->round.last && queue->round.last->job == job)
        queue->round = (struct round){0};
    if (!TAILQ_EMPTY(&queue->jobs))
        return;
    TAILQ_REMOVE(&queues->list, queue, link);
    queues->count--;
    free(queue);
}

struct decode_job *job_queues_next(const struct job_queues *queues, const struct decode_job *job)
{
    if (job && TAILQ_NEXT(job, link))
        return TAILQ_NEXT(job, link);
    const struct job_queue *queue = job ? TAILQ_NEXT(job->queue, link) : TAILQ_FIRST(&queues->list);
    return queue ? TAILQ_FIRST(&queue->jobs) : NULL;
}

const struct sequence *job_queues_priority(const struct job_queues *queues)
{
    const struct decode_job *job = job_queues_next(queues, NULL);
    while (job && decode_job_has_ended(job))
        job = TAILQ_NEXT(job, link);
    const struct sequence *completion = job ? job->sequences + 1 : NULL;
    while (completion && completion->finished)
        completion++;
    return completion;
}

void job_queues_pass_priority(struct job_queues *queues)
{
    struct job_queue *first = TAILQ_FIRST(&queues->list);
    TAILQ_REMOVE(&queues->list, first, link);
    TAILQ_INSERT_TAIL(&queues->list, first, link);
}
