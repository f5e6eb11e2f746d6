#include "engine/head/runs/execute.h"

#include "base/text.h"
#include "engine/head/runs/run.h"
#include "engine/head/runs/training.h"
#include "engine/head/sampling/ephemeral.h"

#include <inttypes.h>

/* The run's adapter was created when the run was loaded, so only the result is left to give. */
static bool create(struct execution *execution, struct error *err)
{
    (void)err;
    execution->result = (struct result){RESULT_READY, .run = execution->run->record.id};
    return true;
}

static bool refuse(struct execution *execution, struct error *err)
{
    *err = execution->request.refusal;
    return false;
}

static void forget_gradient(struct run *run)
{
    run->loaded.gradient = GRADIENT_NONE;
    run->loaded.step_lost = false;
    training_end_step(run);
}

/* The client has begun its next step without repeating an optim_step that was lost. */
static bool discard_lost_step(struct run *run, struct error *err)
{
    if (!workers_call(run->group->workers, (struct command){COMMAND_DISCARD, .adapter = run->loaded.adapter}, NULL,
                      err))
        return false;
    forget_gradient(run);
    return true;
}

/* A run belongs to its text model, so a restart may have given it another vision model than its journal was made for.
 */
static bool check_vision_model(const struct served_model *model, const struct train_request *training,
                               struct error *err)
{
    if (!train_request_has_images(training) || training->vision_fingerprint == model->vision_fingerprint)
        return true;
    const char *refusal = model->config.vision.refusal;
    return fail(
        err, ERROR_USER,
        "its images were accepted for another vision model than %s has now (%s): start the server as it was then",
        model->names[0], refusal[0] ? refusal : "the weights or the image processor's settings differ");
}

static bool train(struct execution *execution, struct error *err)
{
    struct run *run = execution->run;
    if (!check_vision_model(run->group->model, &execution->request.training, err))
        return false;
    if (run->loaded.step_lost && request_adds_gradient(&execution->request) && !discard_lost_step(run, err))
        return false;
    execution->result.kind = RESULT_TRAINED;
    execution->answer.replica_usage = execution->entry.replica_usage;
    enum training_outcome outcome =
        training_compute(run, &execution->request.training, &execution->answer.replica_usage, &execution->arena,
                         &execution->result.trained, err);
    if (outcome == TRAINING_NEEDS_MORE_MEMORY)
        execution->retry = RETRY_WITH_MORE_MEMORY;
    else if (outcome == TRAINING_FAILED && run->engine->stopping)
        execution->retry = RETRY_AFTER_RESTART;
    /* Some micro-batches may have added to the gradient. That does no harm: a retry starts from a restored adapter, and
     * after a failure the step discards its gradient. */
    if (outcome != TRAINING_DONE)
        return false;
    if (request_adds_gradient(&execution->request)) {
        if (run->loaded.gradient == GRADIENT_NONE)
            run->loaded.gradient = GRADIENT_ACCUMULATING;
        execution->answer.state = ENTRY_APPLIED;
    }
    return true;
}

/* Notes that the run has no gradient after this entry. */
static void end_step(struct execution *execution)
{
    forget_gradient(execution->run);
    execution->run->loaded.last_step_entry = execution->entry.number;
    execution->answer.state = ENTRY_APPLIED;
}

static bool step(struct execution *execution, struct error *err)
{
    struct loaded_state *loaded = &execution->run->loaded;
    bool step_failed = loaded->gradient == GRADIENT_INCOMPLETE;
    execution->result = (struct result){RESULT_STEPPED, .gradient_norm = 0};
    if (loaded->gradient == GRADIENT_NONE)
        return true;
    struct command command = {
        step_failed ? COMMAND_DISCARD : COMMAND_STEP, .adapter = loaded->adapter,
        .step = {execution->request.step, loaded->steps + 1, execution->request.kind == REQUEST_UNCHECKED_STEP}};
    struct step_outcome outcome;
    if (!workers_call(execution->run->group->workers, command, &outcome, err)) {
        run_unload(execution->run); /* some workers may have taken the step, so the run is restored as it was before */
        return false;
    }
    end_step(execution);
    if (step_failed)
        return fail(err, ERROR_SERVER,
                    "a forward_backward of this step failed (see its error), so the step's gradient was discarded; the "
                    "weights are unchanged");
    if (!step_outcome_check(&outcome, execution->run->record.lora.optimizer, err))
        return false;
    execution->result.gradient_norm = outcome.gradient_norm;
    loaded->steps++;
    return true;
}

static bool check_name_is_free(const struct execution *execution, struct error *err)
{
    struct run_record owner;
    if (engine_describe_checkpoint(execution->run->engine, execution->run->session->tenant, execution->checkpoint.path,
                                   &owner, err))
        return fail(err, ERROR_USER, "%s exists already: choose another name%s", execution->checkpoint.path,
                    execution->checkpoint.kind == CHECKPOINT_STATE ? ", or pass overwrite=True" : "");
    return err->kind == ERROR_NOT_FOUND;
}

static bool save(struct execution *execution, struct error *err)
{
    const struct run *run = execution->run;
    const struct save_request *request = &execution->request.save;
    struct checkpoint_record *checkpoint = &execution->checkpoint;
    bool with_optimizer = request->kind == CHECKPOINT_STATE;
    *checkpoint = (struct checkpoint_record){
        .run = run->record.number, .kind = request->kind, .lifetime = request->lifetime, .metadata = request->metadata};
    text_format(checkpoint->path, sizeof checkpoint->path, "tinker://%s/%s/%s", run->record.id,
                checkpoint_folders[request->kind], request->name);
    text_copy(checkpoint->recipients, sizeof checkpoint->recipients, request->recipients ? request->recipients : "");
    struct adapter_export export;
    if ((!request->overwrite && !check_name_is_free(execution, err)) ||
        !transfer_begin_export(run->group, run->loaded.adapter, &run->record, with_optimizer ? run->loaded.steps : -1,
                               &export, err))
        return false;
    if (!transfer_write_export(run->group, &export, checkpoint, checkpoint->file, err))
        return fail_within(err, "saving %s", checkpoint->path);
    execution->answer.checkpoint = checkpoint;
    execution->result = (struct result){RESULT_SAVED, .run = run->record.id, .path = checkpoint->path};
    return true;
}

void execute_unprotect_file(struct execution *execution)
{
    if (execution->checkpoint.file[0])
        files_unprotect(execution->run->engine->store, execution->checkpoint.file);
    execution->checkpoint.file[0] = '\0';
}

static bool make_sampler(struct execution *execution, struct error *err)
{
    const struct run_record *run = &execution->run->record;
    struct sampler_record *sampler = &execution->sampler;
    *sampler = (struct sampler_record){
        .fingerprint = run->fingerprint, .entry = execution->entry.number, .inflight = execution->request.inflight};
    text_format(sampler->id, sizeof sampler->id, "%s:sample:entry-%" PRId64, run->session, sampler->entry);
    text_copy(sampler->session, sizeof sampler->session, run->session);
    text_copy(sampler->base_model, sizeof sampler->base_model, run->base_model);
    text_copy(sampler->run, sizeof sampler->run, run->id);
    if (!ephemeral_create(execution->run, sampler, execution->entry.state == ENTRY_APPLIED, err)) {
        execution->retry = execution->run->engine->stopping ? RETRY_AFTER_RESTART : RETRY_NEVER;
        return false;
    }
    execution->answer.state = ENTRY_APPLIED;
    execution->answer.sampler = sampler;
    execution->result = (struct result){RESULT_SAMPLER_MADE, .sampler = sampler->id};
    return true;
}

/* The catalogue is asked, because the fingerprint in a file of format 1 does not tell all models apart. */
static bool check_base_model(const struct run *run, const char *path, struct error *err)
{
    struct run_record source;
    return engine_describe_checkpoint(run->engine, run->session->tenant, path, &source, err) &&
           (source.fingerprint == run->record.fingerprint ||
            fail(err, ERROR_USER,
                 "%s is an adapter for another base model than this run's, with other weights or settings", path));
}

static bool load_checkpoint(struct execution *execution, struct error *err)
{
    struct run *run = execution->run;
    const struct load_request *request = &execution->request.load;
    char *file = execution->entry.file;
    if (!file[0] && (!check_base_model(run, request->path, err) ||
                     !records_pin_checkpoint(run->engine->store, run->record.tenant, request->path,
                                             execution->entry.number, file, err)))
        return false;
    struct adapter_reader reader;
    bool ok = transfer_open(run->group, file, &reader, err) &&
              transfer_check_fits(&reader.header, &run->record.lora, request->optimizer, err);
    /* Earlier versions loaded any numbers, and a replay has to do what they did. */
    struct import_options options = {request->optimizer, .only_finite = execution->entry.state == ENTRY_PENDING};
    if (ok && !transfer_import(run->group, &reader, options, run->loaded.adapter, err)) {
        run_unload(run);
        execution->retry = run->engine->stopping ? RETRY_AFTER_RESTART : RETRY_NEVER;
        ok = false;
    }
    adapter_reader_close(&reader);
    if (!ok)
        return fail_within(err, "loading %s", request->path);
    run->loaded.steps = request->optimizer ? reader.header.steps : 0;
    end_step(execution);
    execution->result = (struct result){RESULT_READY, .run = run->record.id, .path = request->path};
    return true;
}

bool execute_request(struct execution *execution, struct error *err)
{
    static bool (*const actions[])(struct execution *, struct error *) = {
        [REQUEST_CREATE] = create,
        [REQUEST_TRAIN] = train,
        [REQUEST_UNCHECKED_STEP] = step,
        [REQUEST_ADAMW_STEP] = step,
        [REQUEST_STEP] = step,
        [REQUEST_SAVE] = save,
        [REQUEST_MAKE_SAMPLER] = make_sampler,
        [REQUEST_LOAD] = load_checkpoint,
        [REQUEST_REFUSED] = refuse,
    };
    return actions[execution->request.kind](execution, err);
}
