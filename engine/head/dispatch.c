#include "engine/head/dispatch.h"

#include "model/train/plan.h"
#include <sys/param.h>

struct assignment {
    int piece; /* the one that the replica is computing, or has last computed */
    struct call call;
};

struct dispatch {
    struct run *run;
    const struct crew *crew; /* the plan counts replicas within it */
    const struct training *training;
    struct plan plan;
    struct datum *ordered; /* in the plan's order */
    size_t *starts;        /* of each datum's logprobs, in the request's order */
    float *logprobs;
    struct assignment *assignments; /* by replica */
    int ticket, in_flight;
};

static void set_busy(const struct dispatch *dispatch, int replica, bool busy)
{
    pthread_mutex_lock(&dispatch->run->engine->lock);
    group_set_busy(dispatch->run->group, dispatch->crew->replicas[replica], busy);
    pthread_mutex_unlock(&dispatch->run->engine->lock);
}

static bool send_next_piece(struct dispatch *dispatch, int replica, struct error *err)
{
    struct engine *engine = dispatch->run->engine;
    struct assignment *assignment = &dispatch->assignments[replica];
    do
        assignment->piece++;
    while (assignment->piece < dispatch->plan.piece_count &&
           dispatch->plan.pieces[assignment->piece].replica != replica);
    if (assignment->piece == dispatch->plan.piece_count)
        return true;
    if (engine->stopping)
        return fail(err, ERROR_SERVER, "the server is stopping");

    const struct piece *piece = &dispatch->plan.pieces[assignment->piece];
    struct command command = {COMMAND_TRAIN, dispatch->ticket, dispatch->run->residence.adapter,
                              .training = *dispatch->training};
    command.training.datums = dispatch->ordered + piece->first;
    command.training.datum_count = piece->count;
    bool ok = workers_begin_call(dispatch->run->group->workers, dispatch->crew->replicas[replica], &command,
                                 &assignment->call, err);
    dispatch->in_flight += ok;
    if (ok)
        set_busy(dispatch, replica, true);
    return ok;
}

static void keep_logprobs(struct dispatch *dispatch, const struct piece *piece, const float *logprobs)
{
    for (int place = piece->first; place < piece->first + piece->count; place++) {
        size_t count = datum_target_count(&dispatch->ordered[place]);
        memcpy(dispatch->logprobs + dispatch->starts[dispatch->plan.order[place]], logprobs, count * sizeof *logprobs);
        logprobs += count;
    }
}

static bool run_pieces(struct dispatch *dispatch, int replicas, struct error *err)
{
    bool ok = true;
    for (int replica = 0; replica < replicas && ok; replica++) {
        dispatch->assignments[replica].piece = -1;
        ok = send_next_piece(dispatch, replica, err);
    }
    for (; dispatch->in_flight > 0; dispatch->in_flight--) {
        struct received received;
        workers_receive(dispatch->run->group->workers, dispatch->ticket, &received);
        struct assignment *assignment = dispatch->assignments;
        while (!assignment->call.ranks || assignment->call.ranks[0] != received.rank)
            assignment++;
        int replica = (int)(assignment - dispatch->assignments);
        workers_end_call(&assignment->call);
        if (ok && received.reply.failed) {
            *err = received.reply.error;
            ok = false;
        } else if (ok) {
            keep_logprobs(dispatch, &dispatch->plan.pieces[assignment->piece], received.reply.logprobs);
            ok = send_next_piece(dispatch, replica, err);
        }
        set_busy(dispatch, replica, false);
        received_free(&received);
    }
    return ok;
}

static bool train_on(struct run *run, const struct crew *crew, const struct training *training, struct arena *arena,
                     struct trained *out, struct error *err)
{
    int replicas = crew->count;
    size_t count = (size_t)training->datum_count;
    struct plan_limits limits = {run->record.token_budget, replicas, (int)(run->record.seed % (uint64_t)replicas)};
    struct output_shape *shapes = arena_new(arena, count, sizeof *shapes, err);
    struct dispatch dispatch = {
        .run = run,
        .crew = crew,
        .training = training,
        .ordered = arena_new(arena, count, sizeof *dispatch.ordered, err),
        .starts = arena_new(arena, count + 1, sizeof *dispatch.starts, err),
        .assignments = arena_new(arena, (size_t)replicas, sizeof *dispatch.assignments, err),
        .ticket = workers_new_ticket(),
    };
    if (!shapes || !dispatch.ordered || !dispatch.starts || !dispatch.assignments ||
        !plan_make(training->datums, training->datum_count, &limits, arena, &dispatch.plan, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        dispatch.ordered[i] = training->datums[dispatch.plan.order[i]];
        dispatch.starts[i + 1] = dispatch.starts[i] + datum_target_count(&training->datums[i]);
        shapes[i] = (struct output_shape){training->datums[i].length, training->datums[i].width};
    }
    dispatch.logprobs = arena_new(arena, dispatch.starts[count], sizeof(float), err);
    if (!dispatch.logprobs || !run_pieces(&dispatch, replicas, err))
        return false;
    *out = (struct trained){training->datum_count, shapes, dispatch.starts[count], dispatch.logprobs,
                            loss_summarize(training, dispatch.logprobs)};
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
static int replicas_wanted(const struct run *run, const struct training *training)
{
    int64_t tokens = 0;
    for (int i = 0; i < training->datum_count; i++)
        tokens += training->datums[i].length;
    return (int)MIN(CEIL_DIV(tokens, run->record.token_budget), training->datum_count);
}

bool dispatch_training(struct run *run, const struct training *training, struct sharing *sharing, struct arena *arena,
                       struct trained *out, struct error *err)
{
    struct residence *residence = &run->residence;
    bool replays = sharing->replicas > 0;
    int wanted = replays ? sharing->replicas : replicas_wanted(run, training);
    if (training->forward_only) {
        struct crew crew;
        bool ok =
            group_take_crew(run->group, wanted, false, &crew, err) && train_on(run, &crew, training, arena, out, err);
        group_release_crew(run->group, &crew);
        return ok;
    }
    bool folds = replays ? sharing->folded : residence->folded;
    if ((residence->crew.count == 0 || folds) && !change_crew(run, wanted, replays, err))
        return false;
    residence->folded = false;
    *sharing = (struct sharing){residence->crew.count, folds};
    return train_on(run, &residence->crew, training, arena, out, err);
}
