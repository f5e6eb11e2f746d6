#include "engine/head/groups/admission.h"

#include "base/clock.h"
#include "base/text.h"
#include "engine/head/runs/run.h"

#include <string.h>
#include <sys/param.h>

/* Returns whether the group serves a model of that name. A client may add a suffix after a colon, such as
 * ":peft:131072". */
static bool serves(const struct group *group, const char *name)
{
    for (const char *const *served = group->model->names; *served && strlen(name) < MODEL_NAME_SIZE; served++)
        if (text_starts_with(name, *served) && strchr(":", name[strlen(*served)]))
            return true;
    return false;
}

static bool parse_resources(const char *text, struct bundle *out, struct error *err)
{
    *out = (struct bundle){0};
    return !text || !text[0] || bundle_parse(out, text, err) || fail_within(err, "user_metadata[\"resources\"]");
}

bool engine_check_resources(const char *text, struct error *err)
{
    struct bundle bundle;
    return (!text || strlen(text) < RESOURCES_SIZE ||
            fail(err, ERROR_USER, "user_metadata[\"resources\"] may have %d bytes at most", RESOURCES_SIZE - 1)) &&
           parse_resources(text, &bundle, err);
}

static void explain_refusal(struct engine *engine, const struct group_constraints *constraints,
                            const struct bundle *asked, struct error *err)
{
    char models[400] = "", offers[500] = "";
    bool served = !constraints->model;
    for (const struct group *group = engine->groups; group < engine->groups + engine->group_count; group++) {
        for (const char *const *name = group->model->names; *name; name++)
            if (!strstr(models, *name))
                text_append(models, sizeof models, "%s%s", models[0] ? ", " : "", *name);
        if (constraints->model && !serves(group, constraints->model))
            continue;
        served = true;
        if (!constraints->fingerprint || constraints->fingerprint == group->model->fingerprint)
            text_append(offers, sizeof offers, "; group %s has %s", group->options->name,
                        bundle_text(&group->resource_budget.total, asked).text);
    }
    if (!served)
        error_set(err, ERROR_USER, "the model \"%.200s\" is not served here; this server has: %s", constraints->model,
                  models);
    else if (!offers[0])
        error_set(err, ERROR_USER,
                  "%s belongs to the base model %s, and this server now has other weights or other settings in "
                  "config.json (%s): it works again once that model is served as it was",
                  constraints->owner, constraints->made_for, constraints->model ? constraints->model : models);
    else
        error_set(err, ERROR_USER, "no group that serves the model can ever provide %s%s",
                  bundle_text(asked, NULL).text, offers);
}

struct group *admission_choose_group(struct engine *engine, const struct group_constraints *constraints,
                                     struct error *err)
{
    struct bundle asked;
    if (!parse_resources(constraints->resources, &asked, err))
        return NULL;
    struct group *best = NULL;
    int best_score = 0;
    pthread_mutex_lock(&engine->lock);
    for (struct group *group = engine->groups; group < engine->groups + engine->group_count; group++) {
        if ((constraints->model && !serves(group, constraints->model)) ||
            (constraints->fingerprint && constraints->fingerprint != group->model->fingerprint) ||
            bundle_fit_count(&group->resource_budget.total, &asked) == 0)
            continue;
        struct bundle left = budget_available(&group->resource_budget);
        int score = text_equal(constraints->group, group->options->name) ? 3
                    : bundle_fit_count(&left, &asked) > 0                ? 2
                                                                         : 1;
        /* Groups with one fingerprint may still differ in their end tokens, so the model's name breaks a tie. */
        score = 2 * score + (constraints->made_for && serves(group, constraints->made_for));
        if (score > best_score) {
            best = group;
            best_score = score;
        }
    }
    pthread_mutex_unlock(&engine->lock);
    if (!best)
        explain_refusal(engine, constraints, &asked, err);
    return best;
}

/* With the engine's lock held. */
static bool claim_resources(struct run *run, struct error *err)
{
    struct bundle asked;
    if (!run->resource_claim && parse_resources(run->record.resources, &asked, err))
        run->resource_claim =
            manager_request(&run->group->resource_budget.manager, &(struct resource_request){&asked, 1}, err);
    if (!run->resource_claim)
        return false;
    run_move(run, manager_acquire(run->resource_claim) ? EVENT_RESOURCES_GRANTED : EVENT_RESOURCES_QUEUED);
    group_update_needed_for_claims(run->group);
    return true;
}

bool admission_claim_resources(struct run *run, struct error *err)
{
    pthread_mutex_lock(&run->engine->lock);
    bool ok = claim_resources(run, err);
    pthread_mutex_unlock(&run->engine->lock);
    return ok;
}

/* If any run or sampler waits for memory, asks the least recently used of the loaded runs to unload. */
static void request_eviction(struct group *group)
{
    struct run *run, *oldest = NULL;
    turns_wake(group);
    if (TAILQ_EMPTY(&group->memory_budget.manager.waiting))
        return;
    table_foreach (run, &group->engine->runs)
        if (run->group == group && lifecycle_is_loaded(run->state) && (!oldest || run->last_used < oldest->last_used))
            oldest = run;
    if (oldest) {
        run_move(oldest, EVENT_EVICTION_REQUESTED);
        tasks_wake(group->engine->tasks, &oldest->task);
    }
}

bool admission_enlarge_claim(struct run *run, struct memory_shortage shortage)
{
    if (run->shortage.occurred && run->shortage.adapter_limit <= shortage.adapter_limit)
        return false;
    run->shortage = shortage;
    return true;
}

/* Returns the size of a run's memory claim: its own adapter, plus any part of the budget that must stay empty for
 * its passes to fit. A run that needs more than the budget claims all of it, and so gets to try alone. */
static size_t memory_needed(const struct run *run)
{
    size_t budget = run->group->options->adapter_memory;
    size_t kept_empty = run->shortage.occurred ? budget - MIN(run->shortage.adapter_limit, budget) : 0;
    return MIN(group_adapter_memory(run->group, &run->record.lora, true) + kept_empty, budget);
}

/* With the engine's lock held. */
static bool claim_memory(struct run *run, struct error *err)
{
    struct bundle memory = {.memory = (int64_t)memory_needed(run)};
    if (!run->memory_claim)
        run->memory_claim =
            manager_request(&run->group->memory_budget.manager, &(struct resource_request){&memory, 1}, err);
    if (!run->memory_claim)
        return false;
    run_move(run, manager_acquire(run->memory_claim) ? EVENT_MEMORY_GRANTED : EVENT_MEMORY_QUEUED);
    return true;
}

bool admission_request(struct run *run, bool *admitted, struct error *err)
{
    pthread_mutex_lock(&run->engine->lock);
    bool ok = run->state == RUN_WAITING_FOR_MEMORY || claim_resources(run, err);
    if (ok && run->state != RUN_WAITING_FOR_RESOURCES)
        ok = claim_memory(run, err);
    *admitted = run->state == RUN_LOADED;
    run->last_used = clock_now();
    request_eviction(run->group);
    pthread_mutex_unlock(&run->engine->lock);
    return ok;
}

void admission_notify(struct group *group)
{
    struct run *run;
    group_update_needed_for_claims(group);
    table_foreach (run, &group->engine->runs)
        if (run->group == group && lifecycle_is_waiting(run->state) &&
            manager_claim_is_ready(run->state == RUN_WAITING_FOR_MEMORY ? run->memory_claim : run->resource_claim))
            tasks_wake(group->engine->tasks, &run->task);
    request_eviction(group);
}

static void release_claim(struct run *run, struct claim **claim)
{
    pthread_mutex_lock(&run->engine->lock);
    if (*claim) {
        manager_free_claim(*claim);
        *claim = NULL;
        run_move(run, EVENT_CLAIM_RELEASED);
        admission_notify(run->group);
    }
    pthread_mutex_unlock(&run->engine->lock);
}

void admission_release_memory(struct run *run)
{
    release_claim(run, &run->memory_claim);
}

void admission_release_all(struct run *run)
{
    release_claim(run, &run->memory_claim);
    release_claim(run, &run->resource_claim);
}

bool engine_is_paused(struct engine *engine, const char *id, struct error *reason)
{
    struct bundle asked;
    pthread_mutex_lock(&engine->lock);
    const struct run *run = table_get(&engine->runs, id);
    bool placed = run && run->group;
    bool queued =
        placed && run->state == RUN_WAITING_FOR_RESOURCES && parse_resources(run->record.resources, &asked, reason);
    bool no_active_replica = placed && run->group->no_active_replica;
    /* A sample's future names no run, so its group is known only if there is no other. */
    const struct group *group = placed ? run->group : !id[0] && engine->group_count == 1 ? engine->groups : NULL;
    bool cannot_wake = group && group->wake_failure.message[0] && group->no_active_replica;
    if (queued)
        error_set(reason, ERROR_USER, "the run asks for %s; of group %s's %s, other runs hold %s",
                  bundle_text(&asked, NULL).text, run->group->options->name,
                  bundle_text(&run->group->resource_budget.limit, &asked).text,
                  bundle_text(&run->group->resource_budget.used, &asked).text);
    else if (cannot_wake)
        error_set(reason, ERROR_USER, "no replica of group %s can wake: %s", group->options->name,
                  group->wake_failure.message);
    else if (no_active_replica)
        error_set(reason, ERROR_USER, "a replica of group %s is waking", run->group->options->name);
    pthread_mutex_unlock(&engine->lock);
    return queued || cannot_wake || no_active_replica;
}
