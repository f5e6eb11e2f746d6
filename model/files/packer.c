#include "model/files/packer.h"

#include "base/thread_pool.h"
#include "model/files/load_progress.h"

#include <stdlib.h>

/* A part has a tensor for each thread and at least so many bytes for each, unless that would exceed the maximum. */
#define MIN_BYTES_PER_THREAD (16 * MIB)
#define MAX_PART_SIZE (2 * GIB)

/* Consecutive tensors of the plan, with the padding after each. */
struct part {
    const struct planned_tensor *first, *end;
    size_t size;
    char *bytes; /* NULL once the sink has taken them */
};

struct packer {
    const struct load_plan *plan;
    packer_sink *sink;
    void *context;
    struct part packing, packed;
    struct load_progress progress;
    bool ok;
    struct error *err;
};

static size_t offset_of(const struct load_plan *plan, const struct planned_tensor *tensor)
{
    return tensor < load_plan_end(plan) ? tensor->offset : plan->size;
}

static struct part part_from(const struct load_plan *plan, const struct planned_tensor *first, size_t threads)
{
    struct part part = {first, first};
    do
        part.size = offset_of(plan, ++part.end) - first->offset;
    while (part.end < load_plan_end(plan) && offset_of(plan, part.end + 1) - first->offset <= MAX_PART_SIZE &&
           ((size_t)(part.end - first) < threads || part.size < threads * MIN_BYTES_PER_THREAD));
    return part;
}

static void hand_over(struct packer *packer)
{
    struct part *part = &packer->packed;
    if (!part->bytes)
        return;
    packer->ok = packer->ok && packer->sink(packer->context, part->first->offset, part->bytes, part->size, packer->err);
    if (packer->ok)
        load_progress_add(&packer->progress, part->size);
    free(part->bytes);
    part->bytes = NULL;
}

static void pack_tensors(const void *argument, size_t begin, size_t end, int thread)
{
    struct packer *packer = *(struct packer *const *)argument;
    const struct part *part = &packer->packing;
    if (thread == 0)
        hand_over(packer);
    for (const struct planned_tensor *tensor = part->first + begin; tensor < part->first + end; tensor++)
        load_plan_pack(packer->plan, tensor, part->bytes + (tensor->offset - part->first->offset));
}

bool packer_run(const struct load_plan *plan, const struct weights_source *source, uint64_t files_version,
                packer_sink *sink, void *context, struct error *err)
{
    struct thread_pool *pool = weights_source_threads(source, err);
    struct packer *packer = &(struct packer){plan, sink, context, .ok = pool != NULL, err};
    packer->progress = load_progress_start("loading", plan->size, plan->shard->rank > 0);
    for (const struct planned_tensor *next = load_plan_begin(plan); packer->ok && next < load_plan_end(plan);) {
        struct part *part = &packer->packing;
        *part = part_from(plan, next, (size_t)thread_pool_threads(pool));
        part->bytes = memory_new(part->size, 1, err);
        packer->ok = part->bytes != NULL;
        if (packer->ok)
            thread_pool_run(pool, (size_t)(part->end - part->first), 1, pack_tensors, &packer);
        hand_over(packer); /* in case the other threads have left thread 0 no tensor */
        packer->packed = *part;
        next = part->end;
    }
    hand_over(packer);
    thread_pool_destroy(pool);
    return packer->ok && safetensors_check_version(plan->files, files_version, err);
}
