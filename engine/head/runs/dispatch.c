#include "engine/head/runs/dispatch.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/head/groups/admission.h"
#include "engine/head/runs/coaches.h"
#include "engine/head/sampling/eviction.h"
#include "model/train/plan.h"

#include <sys/param.h>

#define MOST_SECONDS_FOR_SAMPLERS 120 /* that a pass waits for their memory */
#define RETRY_SECONDS 0.1

/* A pass may be refused for the memory that other adapters hold. Other runs are kept out by a larger room, which the
 * run can only get by being admitted again. Samplers come and go regardless, so those are waited for. */
static bool teach(struct lesson *lesson, bool replays, struct arena *arena, struct error *err)
{
    struct run *run = lesson->run;
    size_t own_adapter = group_adapter_memory(run->group, &run->record.lora, true);
    lesson->may_overdraw = replays && run->shortage.occurred;
    for (int retries = 0;; retries++) {
        if (run->shortage.occurred)
            eviction_make_room(run->group);
        if (coaches_teach(run->group->coaches, lesson, arena, err))
            return true;
        struct shortage shortage = lesson->shortage;
        bool fits_alone = shortage.adapter_limit >= own_adapter;
        if (!shortage.occurred || !(fits_alone || replays))
            return false;
        run->residence.needs_more_room = admission_widen_room(run, shortage);
        if (run->residence.needs_more_room || !fits_alone || retries * RETRY_SECONDS >= MOST_SECONDS_FOR_SAMPLERS)
            return false;
        if (retries == 0)
            log_info("run %s: a pass waits for samplers to leave the memory that it needs", run->record.id);
        clock_sleep(RETRY_SECONDS);
    }
}

static bool train_on(struct run *run, const struct crew *crew, const struct train_request *training, bool replays,
                     struct arena *arena, struct train_result *out, struct error *err)
{
    int replicas = crew->count;
    size_t count = (size_t)training->datum_count;
    struct train_plan_limits limits = {run->record.token_budget, replicas,
                                       (int)(run->record.seed % (uint64_t)replicas)};
    struct output_shape *shapes = arena_new(arena, count, sizeof *shapes, err);
    struct lesson lesson = {
        .run = run,
        .crew = crew,
        .training = training,
        .ordered = arena_new(arena, count, sizeof *lesson.ordered, err),
        .starts = arena_new(arena, count + 1, sizeof *lesson.starts, err),
    };
    if (!shapes || !lesson.ordered || !lesson.starts ||
        !train_plan_make(training->datums, training->datum_count, &limits, arena, &lesson.plan, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        lesson.ordered[i] = training->datums[lesson.plan.order[i]];
        lesson.starts[i + 1] = lesson.starts[i] + datum_target_count(&training->datums[i]);
        shapes[i] = (struct output_shape){training->datums[i].length, training->datums[i].width};
    }
    lesson.logprobs = arena_new(arena, lesson.starts[count], sizeof(float), err);
    lesson.computed = arena_new(arena, (size_t)lesson.plan.micro_batch_count, sizeof *lesson.computed, err);
    if (!lesson.logprobs || !lesson.computed || !teach(&lesson, replays, arena, err))
        return false;
    *out = (struct train_result){training->datum_count, shapes, lesson.starts[count], lesson.logprobs,
                                 loss_summarize(training, lesson.logprobs)};
    return true;
}

void dispatch_end_step(struct run *run)
{
    if (run->residence.crew.count > 0)
        group_release_crew(run->group, &run->residence.crew);
    run->residence.folded = false;
}

/* What gradient there is goes to the first of the new replicas. */
static bool change_crew(struct run *run, int wanted, bool exactly, struct error *err)
{
    struct residence *residence = &run->residence;
    struct crew crew;
    if (!group_take_crew(run->group, wanted, exactly, &crew, err))
        return false;
    struct command fold = {COMMAND_FOLD, .adapter = residence->adapter, .keeper = crew.replicas[0]};
    bool ok = residence->crew.count == 0 || workers_call(run->group->workers, fold, NULL, err);
    if (ok) {
        pthread_mutex_lock(&run->engine->lock);
        struct crew old = residence->crew;
        residence->crew = crew;
        crew = old;
        pthread_mutex_unlock(&run->engine->lock);
    }
    group_release_crew(run->group, &crew);
    return ok;
}

void dispatch_leave_draining(struct run *run)
{
    pthread_mutex_lock(&run->engine->lock);
    bool draining = group_is_draining(run->group, &run->residence.crew);
    pthread_mutex_unlock(&run->engine->lock);
    struct error ignored; /* it is asked again */
    if (draining && change_crew(run, 1, true, &ignored))
        run->residence.folded = true;
}

/* As many as would each have a micro-batch. */
static int replicas_wanted(const struct run *run, const struct train_request *training)
{
    return (int)MIN(CEIL_DIV(train_request_token_count(training), run->record.token_budget), training->datum_count);
}

bool dispatch_training(struct run *run, const struct train_request *training, struct sharing *sharing,
                       struct arena *arena, struct train_result *out, struct error *err)
{
    struct residence *residence = &run->residence;
    bool replays = sharing->replicas > 0;
    int wanted = replays ? sharing->replicas : replicas_wanted(run, training);
    if (training->forward_only) {
        struct crew crew;
        bool ok = group_take_crew(run->group, wanted, false, &crew, err) &&
                  train_on(run, &crew, training, false, arena, out, err);
        group_release_crew(run->group, &crew);
        return ok;
    }
    bool folds = replays ? sharing->folded : residence->folded;
    if ((residence->crew.count == 0 || folds) && !change_crew(run, wanted, replays, err))
        return false;
    residence->folded = false;
    *sharing = (struct sharing){residence->crew.count, folds};
    return train_on(run, &residence->crew, training, replays, arena, out, err);
}
