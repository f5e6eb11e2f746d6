#include "engine/head/runs/perform.h"

#include "base/text.h"
#include "engine/head/runs/dispatch.h"
#include "engine/head/runs/run.h"
#include "engine/head/sampling/unnamed.h"

#include <inttypes.h>
#include <math.h>

static bool create(struct turn *turn, struct error *err)
{
    (void)err;
    turn->result = (struct result){RESULT_READY, .run = turn->run->record.id};
    return true;
}

static bool refuse(struct turn *turn, struct error *err)
{
    *err = turn->request.refusal;
    return false;
}

static bool train(struct turn *turn, struct error *err)
{
    struct run *run = turn->run;
    turn->result.kind = RESULT_TRAINED;
    turn->answer.sharing = turn->entry.sharing;
    if (!dispatch_training(run, &turn->request.training, &turn->answer.sharing, &turn->arena, &turn->result.trained,
                           err)) {
        /* What its other pieces added does no harm: the step that follows a failed request discards the gradient. */
        turn->abandoned = run->engine->stopping || run->residence.needs_more_room;
        return false;
    }
    if (request_adds_gradient(&turn->request)) {
        run->residence.has_gradient = true;
        turn->answer.state = ENTRY_APPLIED;
    }
    return true;
}

static void reach_boundary(struct turn *turn)
{
    struct residence *residence = &turn->run->residence;
    residence->has_gradient = residence->spoiled = false;
    residence->boundary = turn->entry.number;
    dispatch_end_step(turn->run);
    turn->answer.state = ENTRY_APPLIED;
}

static bool step(struct turn *turn, struct error *err)
{
    struct residence *residence = &turn->run->residence;
    bool spoiled = residence->spoiled;
    turn->result = (struct result){RESULT_STEPPED, .gradient_norm = 0};
    if (!residence->has_gradient && !spoiled)
        return true;
    struct command command = {spoiled ? COMMAND_DISCARD : COMMAND_STEP, .adapter = residence->adapter,
                              .step = {turn->request.adam, residence->steps + 1}};
    if (!workers_call(turn->run->group->workers, command, &turn->result.gradient_norm, err))
        return false;
    reach_boundary(turn);
    if (spoiled)
        return fail(err, ERROR_SERVER,
                    "the server failed a forward_backward of this step, so the step's gradient was discarded; the "
                    "weights are unchanged");
    if (!isfinite(turn->result.gradient_norm))
        return fail(err, ERROR_USER, "the gradient is not finite, and was discarded; the weights are unchanged");
    residence->steps++;
    return true;
}

static bool check_name_is_free(const struct turn *turn, struct error *err)
{
    struct run_record owner;
    if (engine_describe_checkpoint(turn->run->engine, turn->run->session->tenant, turn->checkpoint.path, &owner, err))
        return fail(err, ERROR_USER, "%s exists already: choose another name%s", turn->checkpoint.path,
                    turn->checkpoint.kind == CHECKPOINT_STATE ? ", or pass overwrite=True" : "");
    return err->kind == ERROR_NOT_FOUND;
}

static bool save(struct turn *turn, struct error *err)
{
    const struct run *run = turn->run;
    const struct save *request = &turn->request.save;
    struct checkpoint_record *checkpoint = &turn->checkpoint;
    bool with_optimizer = request->kind == CHECKPOINT_STATE;
    *checkpoint = (struct checkpoint_record){
        .run = run->record.number, .kind = request->kind, .lifetime = request->lifetime, .metadata = request->metadata};
    text_format(checkpoint->path, sizeof checkpoint->path, "tinker://%s/%s/%s", run->record.id,
                checkpoint_folders[request->kind], request->name);
    text_copy(checkpoint->recipients, sizeof checkpoint->recipients, request->recipients ? request->recipients : "");
    struct export export;
    if ((!request->overwrite && !check_name_is_free(turn, err)) ||
        !transfer_begin_export(run->group, run->residence.adapter, &run->record.lora,
                               with_optimizer ? run->residence.steps : -1, &export, err))
        return false;
    if (!transfer_write_export(run->group, &export, checkpoint->file, err))
        return fail_within(err, "saving %s", checkpoint->path);
    checkpoint->size = (int64_t)adapter_file_size(&export.header);
    turn->answer.checkpoint = checkpoint;
    turn->result = (struct result){RESULT_SAVED, .run = run->record.id, .path = checkpoint->path};
    return true;
}

void perform_settle(struct turn *turn)
{
    if (turn->checkpoint.file[0])
        store_settle_file(turn->run->engine->store, turn->checkpoint.file);
    turn->checkpoint.file[0] = '\0';
}

static bool publish(struct turn *turn, struct error *err)
{
    const struct run_record *run = &turn->run->record;
    struct sampler_record *sampler = &turn->sampler;
    *sampler = (struct sampler_record){
        .fingerprint = run->fingerprint, .entry = turn->entry.number, .inflight = turn->request.inflight};
    text_format(sampler->id, sizeof sampler->id, "%s:sample:entry-%" PRId64, run->session, sampler->entry);
    text_copy(sampler->session, sizeof sampler->session, run->session);
    text_copy(sampler->base_model, sizeof sampler->base_model, run->base_model);
    text_copy(sampler->run, sizeof sampler->run, run->id);
    if (!unnamed_publish(turn->run, sampler, turn->entry.state == ENTRY_APPLIED, err)) {
        turn->abandoned = turn->run->engine->stopping;
        return false;
    }
    turn->answer.state = ENTRY_APPLIED;
    turn->answer.sampler = sampler;
    turn->result = (struct result){RESULT_PUBLISHED, .sampler = sampler->id};
    return true;
}

static bool check_loadable(const struct adapter_header *header, const struct lora_config *lora, bool optimizer,
                           struct error *err)
{
    if (header->lora.rank != lora->rank)
        return fail(err, ERROR_USER, "it has LoRA rank %d, and this run has %d", header->lora.rank, lora->rank);
    for (enum projection p = 0; p < PROJECTION_COUNT; p++)
        if (lora_trains(&header->lora, p) != lora_trains(lora, p))
            return fail(err, ERROR_USER, "its train_attn, train_mlp and train_unembed differ from this run's");
    return !optimizer || header->arrays > 1 || fail(err, ERROR_USER, "it has only weights, and no optimizer state");
}

static bool load(struct turn *turn, struct error *err)
{
    struct run *run = turn->run;
    const struct load *request = &turn->request.load;
    char *file = turn->entry.file;
    if (!file[0] &&
        !records_pin_checkpoint(run->engine->store, run->record.tenant, request->path, turn->entry.number, file, err))
        return false;
    struct adapter_reader reader;
    bool ok = transfer_open(run->group, file, &reader, err) &&
              check_loadable(&reader.header, &run->record.lora, request->optimizer, err);
    if (ok && !transfer_import(run->group, &reader, request->optimizer, run->residence.adapter, err)) {
        run_leave_workers(run);
        ok = false;
    }
    adapter_reader_close(&reader);
    if (!ok)
        return fail_within(err, "loading %s", request->path);
    run->residence.steps = request->optimizer ? reader.header.steps : 0;
    reach_boundary(turn);
    turn->result = (struct result){RESULT_READY, .run = run->record.id, .path = request->path};
    return true;
}

bool perform(struct turn *turn, struct error *err)
{
    static bool (*const actions[])(struct turn *, struct error *) = {
        [REQUEST_CREATE] = create,   [REQUEST_TRAIN] = train, [REQUEST_STEP] = step,      [REQUEST_SAVE] = save,
        [REQUEST_PUBLISH] = publish, [REQUEST_LOAD] = load,   [REQUEST_REFUSED] = refuse,
    };
    return actions[turn->request.kind](turn, err);
}
