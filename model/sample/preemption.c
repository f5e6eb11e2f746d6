#include "model/sample/preemption.h"

/* Returns the next older sequence of the same tenant, or NULL. Within a job, the prompt's sequence is the oldest. */
static struct sequence *next_older(struct sequence *sequence)
{
    if (!sequence_is_prompt(sequence))
        return sequence - 1;
    struct decode_job *job = TAILQ_PREV(sequence->job, decode_job_list, link);
    return job ? job->sequences + job->sampling.completion_count : NULL;
}

/* Returns the queue's youngest sequence that has pages, or NULL. It must be younger than `kept`, if that is one of the
 * queue's. */
static struct sequence *youngest_victim(const struct job_queue *queue, const struct sequence *kept)
{
    struct decode_job *job = TAILQ_LAST(&queue->jobs, decode_job_list);
    struct sequence *victim = job->sequences + job->sampling.completion_count;
    while (victim && victim != kept && !sequence_has_pages(victim))
        victim = next_older(victim);
    return victim != kept ? victim : NULL;
}

/* Returns a victim from the tenant that holds the most, if that is over `min_bytes`, or else NULL. */
static struct sequence *victim_of_largest(const struct job_queues *queues, size_t min_bytes,
                                          const struct sequence *kept)
{
    struct sequence *victim = NULL;
    for (const struct job_queue *queue = TAILQ_FIRST(&queues->list); queue; queue = TAILQ_NEXT(queue, link)) {
        struct sequence *candidate = queue->cache_bytes > min_bytes ? youngest_victim(queue, kept) : NULL;
        if (candidate) {
            victim = candidate;
            min_bytes = queue->cache_bytes;
        }
    }
    return victim;
}

/* Returns the next sequence to preempt in favour of `sequence`, or NULL. */
static struct sequence *choose_victim(const struct cache *cache, const struct job_queues *queues,
                                      const struct sequence *sequence, int spare)
{
    const struct pages *pages = &cache->pages;
    const struct job_queue *own = sequence->job->queue;
    const struct sequence *priority = job_queues_priority(queues);
    size_t share = cache_limit(cache) / (size_t)queues->count;
    struct page_counts wanted = cache_pages_wanted(cache, sequence, spare);
    size_t needed = pages_needs_state(pages, sequence) ? pages->states.size : 0;
    for (enum page_kind kind = 0; kind < PAGE_KINDS; kind++)
        needed += (size_t)wanted.of[kind] * pages->pools[kind].page_size;
    struct sequence *victim = own->cache_bytes + needed <= share ? victim_of_largest(queues, share, priority) : NULL;
    if (!victim && spare == 0)
        victim = youngest_victim(own, sequence);
    if (!victim && sequence_shares_priority(sequence, priority))
        victim = victim_of_largest(queues, 0, priority);
    return victim;
}

bool preemption_make_room(struct cache *cache, const struct job_queues *queues, const struct sequence *sequence,
                          int spare)
{
    while (!cache_reserve(cache, sequence, spare)) {
        struct sequence *victim = choose_victim(cache, queues, sequence, spare);
        if (!victim)
            return false;
        pages_release(&cache->pages, victim);
    }
    return true;
}

void preemption_shrink(struct cache *cache, const struct job_queues *queues, size_t limit)
{
    const struct sequence *priority = job_queues_priority(queues);
    while (cache_in_use(cache) > limit) {
        struct sequence *victim = victim_of_largest(queues, 0, priority);
        pages_release(&cache->pages, victim ? victim : victim_of_largest(queues, 0, NULL));
    }
}
