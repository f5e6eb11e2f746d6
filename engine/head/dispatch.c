#include "engine/head/dispatch.h"

#include "model/train/plan.h"

struct assignment {
    int piece; /* the one that the replica is computing, or has last computed */
    struct call call;
};

struct dispatch {
    struct run *run;
    const struct training *training;
    struct plan plan;
    struct datum *ordered; /* in the plan's order */
    size_t *starts;        /* of each datum's logprobs, in the request's order */
    float *logprobs;
    struct assignment *assignments; /* by replica */
    int ticket, in_flight;
};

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
    bool ok = workers_begin_call(engine->workers, replica, &command, &assignment->call, err);
    dispatch->in_flight += ok;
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
        workers_receive(dispatch->run->engine->workers, dispatch->ticket, &received);
        struct assignment *assignment = &dispatch->assignments[received.replica];
        workers_end_call(&assignment->call);
        if (ok && received.reply.failed) {
            *err = received.reply.error;
            ok = false;
        } else if (ok) {
            keep_logprobs(dispatch, &dispatch->plan.pieces[assignment->piece], received.reply.logprobs);
            ok = send_next_piece(dispatch, received.replica, err);
        }
        received_free(&received);
    }
    return ok;
}

bool dispatch_training(struct run *run, const struct training *training, struct arena *arena, struct trained *out,
                       struct error *err)
{
    int replicas = workers_layout(run->engine->workers)->replicas;
    size_t count = (size_t)training->datum_count;
    struct plan_limits limits = {run->record.token_budget, replicas, (int)(run->record.seed % (uint64_t)replicas)};
    struct output_shape *shapes = arena_new(arena, count, sizeof *shapes, err);
    struct dispatch dispatch = {
        .run = run,
        .training = training,
        .ordered = arena_new(arena, count, sizeof *dispatch.ordered, err),
        .starts = arena_new(arena, count + 1, sizeof *dispatch.starts, err),
        .assignments = arena_new(arena, (size_t)replicas, sizeof *dispatch.assignments, err),
        .ticket = workers_new_ticket(run->engine->workers),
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
