#include "engine/head/runs/training.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/head/groups/admission.h"
#include "engine/head/runs/train_scheduler.h"
#include "engine/head/sampling/eviction.h"
#include "model/train/micro_batch_plan.h"

#include <string.h>
#include <sys/param.h>

#define MAX_SECONDS_FOR_SAMPLERS 120 /* how long a pass waits for samplers to free its memory */
#define RETRY_SECONDS 0.1

/* Computes the train job. A pass may not fit beside the other adapters on a worker, which is called a shortage.
 *
 * The run then enlarges its memory claim, to keep other runs out. A claim takes effect only on admission, so this
 * returns TRAINING_NEEDS_MORE_MEMORY, and the caller has the run unloaded and admitted again. If the claim was large
 * enough already, the adapters in the way are those of samplers that hold no claim. The train job then waits for
 * them to be evicted. */
static enum training_outcome compute_job(struct train_job *job, bool is_replay, struct arena *arena, struct error *err)
{
    struct run *run = job->run;
    size_t own_adapter = group_adapter_memory(run->group, &run->record.lora, true);
    /* Once the run has met a shortage, its replays may exceed the memory pool, because a replay that failed would lose
     * the run. */
    job->may_overcommit = is_replay && run->shortage.occurred;
    for (int retries = 0;; retries++) {
        if (run->shortage.occurred)
            eviction_free_memory(run->group);
        if (train_scheduler_compute(run->group->train_scheduler, job, arena, err))
            return TRAINING_DONE;
        struct memory_shortage shortage = job->shortage;
        bool fits_alone = shortage.adapter_limit >= own_adapter;
        if (!shortage.occurred || !(fits_alone || is_replay))
            return TRAINING_FAILED;
        if (admission_enlarge_claim(run, shortage))
            return TRAINING_NEEDS_MORE_MEMORY;
        if (!fits_alone || retries * RETRY_SECONDS >= MAX_SECONDS_FOR_SAMPLERS)
            return TRAINING_FAILED;
        if (retries == 0)
            log_info("run %s: a pass waits for samplers to leave the memory that it needs", run->record.id);
        clock_sleep(RETRY_SECONDS);
    }
}

/* Measures the loss, and then leaves only the targets' logprobs in the job's outputs. */
static struct train_result result_of(struct train_job *job, const struct output_shape *shapes)
{
    const struct train_request *training = job->training;
    struct train_result result = {training->datum_count, shapes, 0, job->outputs, loss_measure(training, job->outputs)};
    for (int i = 0; i < training->datum_count; i++) {
        size_t count = datum_target_count(&training->datums[i]);
        memmove(job->outputs + result.logprob_count, job->outputs + job->starts[i], count * sizeof(float));
        result.logprob_count += count;
    }
    return result;
}

static enum training_outcome train_on(struct run *run, const struct replica_set *set,
                                      const struct train_request *training, bool is_replay, struct arena *arena,
                                      struct train_result *out, struct error *err)
{
    int replicas = set->count;
    size_t count = (size_t)training->datum_count;
    struct micro_batch_limits limits = {.token_budget = run->record.token_budget,
                                        .replicas = replicas,
                                        .largest_goes_to = (int)(run->record.seed % (uint64_t)replicas)};
    struct output_shape *shapes = arena_new(arena, count, sizeof *shapes, err);
    struct train_job job = {
        .run = run,
        .replica_set = set,
        .training = training,
        .ordered = arena_new(arena, count, sizeof *job.ordered, err),
        .starts = arena_new(arena, count + 1, sizeof *job.starts, err),
    };
    if (!shapes || !job.ordered || !job.starts ||
        !micro_batch_plan_make(training->datums, training->datum_count, &limits, arena, &job.plan, err))
        return TRAINING_FAILED;
    for (size_t i = 0; i < count; i++) {
        job.ordered[i] = training->datums[job.plan.order[i]];
        job.starts[i + 1] = job.starts[i] + datum_output_count(&training->datums[i]);
        shapes[i] = (struct output_shape){training->datums[i].length, training->datums[i].width};
    }
    job.outputs = arena_new(arena, job.starts[count], sizeof(float), err);
    job.computed = arena_new(arena, (size_t)job.plan.micro_batch_count, sizeof *job.computed, err);
    enum training_outcome outcome =
        job.outputs && job.computed ? compute_job(&job, is_replay, arena, err) : TRAINING_FAILED;
    if (outcome == TRAINING_DONE)
        *out = result_of(&job, shapes);
    return outcome;
}

void training_end_step(struct run *run)
{
    if (run->loaded.replica_set.count > 0)
        group_release_replicas(run->group, &run->loaded.replica_set);
    run->loaded.reduced = false;
}

/* Gives the run a new set of replicas. Any gradient so far is reduced onto the first of them. */
static bool change_replicas(struct run *run, int wanted, bool exactly, struct error *err)
{
    struct loaded_state *loaded = &run->loaded;
    struct replica_set set;
    if (!group_acquire_replicas(run->group, wanted, exactly, &set, err))
        return false;
    struct command reduce = {COMMAND_REDUCE, .adapter = loaded->adapter, .root = set.replicas[0]};
    bool ok = loaded->replica_set.count == 0 || workers_call(run->group->workers, reduce, NULL, err);
    if (ok) {
        pthread_mutex_lock(&run->engine->lock);
        struct replica_set old = loaded->replica_set;
        loaded->replica_set = set;
        set = old;
        pthread_mutex_unlock(&run->engine->lock);
    }
    group_release_replicas(run->group, &set);
    return ok;
}

void training_move_gradient(struct run *run)
{
    pthread_mutex_lock(&run->engine->lock);
    bool draining = group_is_draining(run->group, &run->loaded.replica_set);
    pthread_mutex_unlock(&run->engine->lock);
    struct error ignored; /* housekeeping wakes the run to try again */
    if (draining && change_replicas(run, 1, true, &ignored))
        run->loaded.reduced = true;
}

/* Returns how many replicas are worth waking for the request: one for each token budget, and no more than it has
 * datums. If more than that are active, the request is split over all of them. */
static int replicas_wanted(const struct run *run, const struct train_request *training)
{
    return (int)MIN(CEIL_DIV(train_request_token_count(training), run->record.token_budget), training->datum_count);
}

enum training_outcome training_compute(struct run *run, const struct train_request *training,
                                       struct replica_usage *usage, struct arena *arena, struct train_result *out,
                                       struct error *err)
{
    struct loaded_state *loaded = &run->loaded;
    bool is_replay = usage->replicas > 0;
    int wanted = is_replay ? usage->replicas : replicas_wanted(run, training);
    if (training->forward_only) {
        struct replica_set set;
        if (!group_acquire_replicas(run->group, wanted, false, &set, err))
            return TRAINING_FAILED;
        enum training_outcome outcome = train_on(run, &set, training, false, arena, out, err);
        group_release_replicas(run->group, &set);
        return outcome;
    }
    /* If training_move_gradient has reduced the step's gradient onto one replica, the step takes a new set of replicas.
     * A replay does not repeat that move, but change_replicas reduces the same parts here, and so gets the same sum. */
    bool reduces = is_replay ? usage->reduced : loaded->reduced;
    if ((loaded->replica_set.count == 0 || reduces) && !change_replicas(run, wanted, is_replay, err))
        return TRAINING_FAILED;
    loaded->reduced = false;
    *usage = (struct replica_usage){loaded->replica_set.count, reduces};
    return train_on(run, &loaded->replica_set, training, is_replay, arena, out, err);
}
