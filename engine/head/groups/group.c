#include "engine/head/groups/group.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "engine/head/groups/admission.h"
#include "engine/head/runs/train_scheduler.h"
#include "engine/head/sampling/decode_scheduler.h"
#include "engine/head/sampling/eviction.h"
#include "engine/head/state.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#define MAX_TICK_SECONDS 1.0
#define SECONDS_AFTER_FAILURE 5

static int active_count(const struct group *group)
{
    return scaling_count(&group->scaling, REPLICA_ACTIVE);
}

void group_want(struct group *group, int replicas)
{
    if (replicas <= MAX(group->scaling.wanted, active_count(group)))
        return;
    group->scaling.wanted = replicas;
    pthread_cond_broadcast(&group->changed);
}

void group_set_busy(struct group *group, int replica, bool busy)
{
    group->scaling.replicas[replica].busy += busy ? 1 : -1;
    group->scaling.replicas[replica].since = clock_now();
}

bool group_is_draining(const struct group *group, const struct replica_set *set)
{
    for (int i = 0; i < set->count; i++)
        if (group->scaling.replicas[set->replicas[i]].state == REPLICA_DRAINING)
            return true;
    return false;
}

void group_update_needed_for_claims(struct group *group)
{
    group->scaling.needed_for_claims =
        bundle_cover_count(&group->resource_budget.used, &group->options->replica_resources);
    pthread_cond_broadcast(&group->changed);
}

/* With the engine's lock held, waits until a replica is active, and until `wanted` are if parked ones can be woken. */
static bool await_active(struct group *group, int wanted, struct error *err)
{
    const struct scaling *scaling = &group->scaling;
    while (active_count(group) == 0 ||
           (active_count(group) < MIN(wanted, scaling->max_active) && scaling_count(scaling, REPLICA_PARKED) > 0)) {
        if (group->engine->stopping)
            return fail(err, ERROR_SERVER, "the server is stopping");
        group_want(group, wanted);
        pthread_cond_wait(&group->changed, &group->engine->lock);
    }
    return true;
}

bool group_acquire_replicas(struct group *group, int wanted, bool exactly, struct replica_set *out, struct error *err)
{
    struct scaling *scaling = &group->scaling;
    *out = (struct replica_set){.replicas = memory_new((size_t)scaling->count, sizeof *out->replicas, err)};
    pthread_mutex_lock(&group->engine->lock);
    bool ok = out->replicas && await_active(group, exactly ? wanted : 1, err), all_busy = true;
    for (int i = 0; ok && i < scaling->count && !(exactly && out->count == wanted); i++) {
        if (scaling->replicas[i].state != REPLICA_ACTIVE)
            continue;
        all_busy = all_busy && scaling->replicas[i].busy;
        scaling->replicas[i].runs++;
        out->replicas[out->count++] = i;
    }
    if (ok && !exactly)
        group_want(group, MAX(wanted, out->count + all_busy));
    pthread_mutex_unlock(&group->engine->lock);
    if (!ok) {
        free(out->replicas);
        out->replicas = NULL;
    }
    return ok;
}

void group_release_replicas(struct group *group, struct replica_set *set)
{
    pthread_mutex_lock(&group->engine->lock);
    for (int i = 0; i < set->count; i++)
        group->scaling.replicas[set->replicas[i]].runs--;
    if (group_is_draining(group, set))
        pthread_cond_broadcast(&group->changed);
    struct replica_set released = *set;
    *set = (struct replica_set){0};
    pthread_mutex_unlock(&group->engine->lock);
    free(released.replicas);
}

size_t group_adapter_memory(const struct group *group, const struct lora_config *lora, bool trainable)
{
    const struct group_layout *layout = workers_layout(group->workers);
    struct adapter_target target = {layout->ranks_per_replica, layout->stages, group->options->activations,
                                    group->options->offload_above};
    return adapter_memory(&group->model->config, lora, trainable, &target).pool;
}

uint64_t group_create_adapter(struct group *group, struct command command, struct error *err)
{
    pthread_mutex_lock(&group->engine->lock);
    bool awake = await_active(group, 1, err);
    group->scaling.adapters += awake;
    /* Restart the idle time of the only active replica, so that it does not drain before the adapter is used. */
    for (int i = 0; awake && active_count(group) == 1 && i < group->scaling.count; i++)
        if (group->scaling.replicas[i].state == REPLICA_ACTIVE)
            group->scaling.replicas[i].since = clock_now();
    pthread_mutex_unlock(&group->engine->lock);
    command.adapter = workers_new_handle();
    if (awake && workers_call(group->workers, command, NULL, err))
        return command.adapter;
    if (awake)
        group_drop_adapter(group, command.adapter);
    return 0;
}

void group_drop_adapter(struct group *group, uint64_t adapter)
{
    struct error ignored; /* at worst, the workers keep some memory */
    (void)workers_call(group->workers, (struct command){COMMAND_DROP, .adapter = adapter}, NULL, &ignored);
    pthread_mutex_lock(&group->engine->lock);
    if (--group->scaling.adapters == 0)
        pthread_cond_broadcast(&group->changed);
    pthread_mutex_unlock(&group->engine->lock);
}

static void set_state(struct group *group, int replica, enum replica_state state)
{
    group->scaling.replicas[replica].state = state;
    group->scaling.replicas[replica].since = clock_now();
    group->no_active_replica = active_count(group) == 0;
    log_info("group %s: replica %d is %s", group->options->name, group->options->first_replica + replica,
             replica_state_names[state]);
    pthread_cond_broadcast(&group->changed);
    /* Housekeeping moves runs and samplers off a draining replica. */
    pthread_cond_signal(&group->engine->housekeeping_wake);
    decode_scheduler_wake(group->decode_scheduler);
}

/* Call with the engine's lock held. It is released while a replica wakes or parks. */
static void apply_action(struct group *group, struct scaling_action action)
{
    struct engine *engine = group->engine;
    struct error err;
    bool ok = true;
    if (action.kind == SCALING_WAKE || action.kind == SCALING_PARK) {
        pthread_mutex_unlock(&engine->lock);
        if (action.kind == SCALING_PARK)
            workers_park(group->workers, action.replica);
        else
            ok = workers_wake(group->workers, action.replica, &err);
        pthread_mutex_lock(&engine->lock);
    }
    if (action.kind == SCALING_WAKE)
        group->wake_failure = ok ? (struct error){0} : err;
    if (ok) {
        set_state(group, action.replica,
                  action.kind == SCALING_PARK    ? REPLICA_PARKED
                  : action.kind == SCALING_DRAIN ? REPLICA_DRAINING
                                                 : REPLICA_ACTIVE);
        return;
    }
    log_error("group %s: replica %d cannot wake: %s", group->options->name,
              group->options->first_replica + action.replica, err.message);
    for (double start = clock_now(); !engine->stopping && clock_now() - start < SECONDS_AFTER_FAILURE;)
        clock_wait(&group->changed, &engine->lock, MAX_TICK_SECONDS);
}

/* Returns how many replicas the job should have ranks for. That is the maximum if work needs more than there are,
 * and otherwise leaves out those that have been parked for the release timeout. One replica always stays. */
static int desired_job_size(const struct group *group)
{
    const struct scaling *scaling = &group->scaling;
    bool runs_wait = !TAILQ_EMPTY(&group->resource_budget.manager.waiting);
    if ((scaling->wanted > scaling->count || runs_wait) && group->options->max_replicas > scaling->count)
        return group->options->max_replicas;
    int size = scaling->count;
    for (const struct replica *replica = scaling->replicas; replica < scaling->replicas + scaling->count; replica++)
        size -= replica->state == REPLICA_PARKED && clock_now() - replica->since >= group->options->release_timeout;
    return MAX(size, 1);
}

static void *scaler_thread(void *argument)
{
    struct group *group = argument;
    struct engine *engine = group->engine;
    const struct engine_options *options = &engine->options;
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping) {
        struct scaling_action action = scaling_next(&group->scaling, clock_now());
        if (action.kind != SCALING_NONE) {
            apply_action(group, action);
            continue;
        }
        if (options->resize && desired_job_size(group) != group->scaling.count)
            options->resize(options->context, (int)(group - engine->groups), desired_job_size(group),
                            group->options->max_replicas);
        if (active_count(group) > 0)
            group->scaling.wanted = 0;
        if (scaling_count(&group->scaling, REPLICA_DRAINING) > 0)
            pthread_cond_signal(&engine->housekeeping_wake);
        clock_wait(&group->changed, &engine->lock, fmin(group->scaling.idle_timeout / 4, MAX_TICK_SECONDS));
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

static struct bundle resources_of(const struct group *group, int replicas)
{
    struct bundle total = {0};
    (void)bundle_add(&total, &group->options->replica_resources, replicas);
    return total;
}

bool group_start(struct group *group, struct engine *engine, const struct group_options *options, struct error *err)
{
    int count = workers_layout(options->workers)->replicas;
    *group = (struct group){
        .engine = engine,
        .options = options,
        .model = &options->model,
        .workers = options->workers,
        .scaling = {memory_new((size_t)count, sizeof(struct replica), err), count, options->min_replicas, count,
                    .idle_timeout = options->idle_timeout},
        .samplers = {.changed = PTHREAD_COND_INITIALIZER,
                     .eviction = {.function = eviction_task, .owner = group},
                     .queue = TAILQ_HEAD_INITIALIZER(group->samplers.queue),
                     .turns = {.function = turns_task, .owner = group}},
        .changed = PTHREAD_COND_INITIALIZER,
    };
    struct bundle total = resources_of(group, MAX(count, options->max_replicas)), open = resources_of(group, count);
    budget_init(&group->resource_budget, &total);
    budget_set_limit(&group->resource_budget, &open);
    budget_init(&group->memory_budget, &(struct bundle){.memory = (int64_t)options->adapter_memory});
    group->memory_budget.manager.first_in_first_out = true;
    for (int i = 0; group->scaling.replicas && i < count; i++)
        group->scaling.replicas[i].since = clock_now();
    group->decode_scheduler = group->scaling.replicas ? decode_scheduler_create(group, err) : NULL;
    group->train_scheduler = train_scheduler_create(group, err);
    return group->decode_scheduler && group->train_scheduler &&
           thread_start(&group->scaler, "scaler", scaler_thread, group, err);
}

void group_stop(struct group *group)
{
    pthread_mutex_lock(&group->engine->lock);
    pthread_cond_broadcast(&group->changed);
    pthread_mutex_unlock(&group->engine->lock);
    for (int i = 0; i < group->scaling.count; i++)
        workers_withdraw_spare(group->workers, i);
    thread_join(&group->scaler);
}

void group_free(struct group *group)
{
    decode_scheduler_destroy(group->decode_scheduler);
    train_scheduler_destroy(group->train_scheduler);
    free(group->scaling.replicas);
}

enum replica_state engine_replica_state(struct engine *engine, int group, int replica)
{
    pthread_mutex_lock(&engine->lock);
    enum replica_state state = engine->groups[group].scaling.replicas[replica].state;
    pthread_mutex_unlock(&engine->lock);
    return state;
}

static struct group *find_group(struct engine *engine, const char *name, struct error *err)
{
    char known[512] = "";
    for (struct group *group = engine->groups; group < engine->groups + engine->group_count; group++) {
        if (name ? text_equal(name, group->options->name) : engine->group_count == 1)
            return group;
        text_append(known, sizeof known, "%s%s", known[0] ? ", " : "", group->options->name);
    }
    error_set(err, ERROR_USER, "give --group, with one of: %s", known);
    return NULL;
}

bool engine_scale(struct engine *engine, const char *name, int replicas, bool *restarts, struct error *err)
{
    struct group *group = find_group(engine, name, err);
    if (!group)
        return false;
    struct scaling *scaling = &group->scaling;
    int size = MAX(replicas, 1);
    *restarts = engine->options.resize && size != scaling->count;
    if (!*restarts && size > scaling->count)
        return fail(err, ERROR_USER,
                    "the job has ranks for %d replica(s) of this group: only tinkerd launch can add more",
                    scaling->count);
    pthread_mutex_lock(&engine->lock);
    if (*restarts) {
        engine->options.resize(engine->options.context, (int)(group - engine->groups), size, size);
    } else {
        scaling->min_active = MIN(group->options->min_replicas, replicas);
        scaling->max_active = size;
        scaling->wanted = replicas;
        for (int i = 0; replicas == 0 && i < scaling->count; i++)
            if (scaling->replicas[i].state == REPLICA_ACTIVE)
                scaling->replicas[i].since = -INFINITY; /* idle for long enough, whatever the timeout */
        struct bundle open = resources_of(group, size);
        budget_set_limit(&group->resource_budget, &open);
        admission_notify(group);
    }
    pthread_mutex_unlock(&engine->lock);
    return true;
}
