/* Accepts requests for runs: checks each one, commits it to the journal, adds its future and wakes the run's task. */
#include "base/log.h"
#include "base/secret.h"
#include "base/text.h"
#include "engine/head/groups/admission.h"
#include "engine/head/runs/run.h"
#include "engine/head/sequences/provenance.h"
#include "engine/head/sessions.h"
#include "engine/store/journal.h"

#include <inttypes.h>

static bool encode(struct request *request, struct buffer *out, struct error *err)
{
    struct codec writer = codec_writer(out, err);
    return request_codec(&writer, request);
}

/* Adds the future of a committed entry that was pending a moment ago. */
static bool add_future(struct run *run, int64_t entry, struct error *err)
{
    bool added;
    struct future_id future = future_of_entry(entry);
    if (!futures_add(run->engine->futures, future.text, run->session->tenant, run->record.id, &added, err))
        return false;
    /* The run may have answered the entry since, and that future may be gone. An empty result removes the new one. */
    if (added && run->last_answered_entry >= entry)
        futures_finish(run->engine->futures, future.text, &(struct buffer){0});
    return true;
}

/* Gives the future of an entry that has just been committed, and wakes the run to take it. */
static void start_entry(struct run *run, int64_t entry, struct future_id *out)
{
    struct error ignored; /* the first poll then adds the future */
    (void)add_future(run, entry, &ignored);
    *out = future_of_entry(entry);
    run->retention.accepted++;
    tasks_wake(run->engine->tasks, &run->task);
}

bool engine_describe_checkpoint(struct engine *engine, struct tenant *tenant, const char *path, struct run_record *out,
                                struct error *err)
{
    struct checkpoint_record checkpoint;
    if (!records_find_checkpoint(engine->store, tenant->name, path, &checkpoint, out, err))
        return false;
    /* The LoRA settings come from the file's header, so that the checkpoint still loads if its run's row is damaged. If
     * the file cannot be read, loading it will say so. */
    char file[PATH_MAX];
    struct adapter_reader reader = {0};
    struct error ignored;
    if (files_path(engine->store, checkpoint.file, file, &ignored) && adapter_reader_open(&reader, file, &ignored))
        out->lora = reader.header.lora;
    adapter_reader_close(&reader);
    return true;
}

/* A model whose layers have one block each, as in Nemotron-H, may have none of the kind that a switch selects. */
static bool check_trains_something(const struct group *group, const struct lora_config *lora, struct error *err)
{
    return lora_parameter_count(&group->model->config, lora) > 0 ||
           fail(err, ERROR_USER, "%s has no layers that %s would train", group->model->names[0],
                lora->train_mlp ? "train_mlp" : "train_attn");
}

/* Checks that a load does not ask for another optimizer than the one which `holder` has. */
static bool check_choice(struct optimizer_choice choice, enum optimizer_id fixed, const char *holder, struct error *err)
{
    return !choice.is_given || choice.optimizer == fixed ||
           fail(err, ERROR_USER, "optimizer_config asks for %s, and cannot replace the optimizer of %s, which is %s",
                optimizer_kind_of(choice.optimizer)->name, holder, optimizer_kind_of(fixed)->name);
}

/* Gives the run that saved the checkpoint. Its optimizer goes on only together with its state. */
static bool describe_source(struct engine *engine, struct tenant *tenant, const struct load_request *from,
                            struct run_record *source, struct error *err)
{
    if (!engine_describe_checkpoint(engine, tenant, from->path, source, err))
        return false;
    if (from->optimizer)
        return check_choice(from->choice, source->lora.optimizer, "the state that is loaded", err);
    source->lora.optimizer = from->choice.optimizer;
    return true;
}

/* Fills in the record of a new run, and returns the group that it goes to. */
static struct group *describe_new_run(struct engine *engine, const struct session *session,
                                      const struct create_run_request *request, struct run_record *record,
                                      struct error *err)
{
    struct run_record source = {.lora = request->lora};
    if ((request->from.path && !describe_source(engine, session->tenant, &request->from, &source, err)) ||
        !lora_check(&source.lora, err))
        return NULL;
    text_copy(record->resources, sizeof record->resources,
              request->resources ? request->resources : session->resources);
    struct group *group =
        admission_choose_group(engine,
                               &(struct group_constraints){request->base_model, source.fingerprint, request->from.path,
                                                           source.base_model, record->resources},
                               err);
    if (!group || !check_trains_something(group, &source.lora, err))
        return NULL;
    text_copy(record->tenant, sizeof record->tenant, session->tenant->name);
    text_copy(record->group, sizeof record->group, group->options->name);
    text_copy(record->session, sizeof record->session, request->session);
    text_copy(record->base_model, sizeof record->base_model,
              request->base_model ? request->base_model : source.base_model);
    record->fingerprint = group->model->fingerprint;
    record->lora = source.lora;
    /* The token budget decides how requests are cut into micro-batches, and the seed which replica gets each. A
     * run that resumes from a checkpoint inherits both, so that it rounds exactly as the original run would. */
    record->seed = request->from.path ? source.seed : request->seed;
    record->token_budget = source.token_budget > 0 ? source.token_budget : group->options->token_budget;
    return group;
}

bool engine_create_run(struct engine *engine, struct tenant *tenant, const struct create_run_request *request,
                       struct future_id *out, struct error *err)
{
    struct run_record record = {0};
    const struct session *session = sessions_touch(engine, tenant, request->session, err);
    if (!session)
        return false;
    /* The SDK builds this id by itself when it resumes from a checkpoint. */
    text_format(record.id, sizeof record.id, "%s:train:%" PRIu64, request->session, request->seq_id);
    int64_t entry = 0, highest = 0;
    struct run *run = engine_find(engine, &engine->runs, record.id);
    if (run) {
        bool found = journal_find(engine->store, run->record.number, 0, &entry, &highest, err);
        *out = future_of_entry(entry);
        return found;
    }

    struct request first = {request->from.path ? REQUEST_LOAD : REQUEST_CREATE, .load = request->from};
    struct buffer bytes = {0};
    struct group *group = tenants_check_room(engine, tenant, HELD_RUNS, err)
                              ? describe_new_run(engine, session, request, &record, err)
                              : NULL;
    bool ok = group && encode(&first, &bytes, err) &&
              records_add_run(engine->store, &record, request->metadata, &bytes, &entry, err);
    run = ok ? run_add(engine, &record, group, err) : NULL;
    if (run) {
        activity_count_queued(run, bytes.size);
        log_info("run %s: LoRA rank %d on %s, in group %s, with a token budget of %d", record.id, record.lora.rank,
                 record.base_model, record.group, record.token_budget);
        start_entry(run, entry, out);
    }
    buffer_free(&bytes);
    return run != NULL;
}

static struct run *find_run(struct engine *engine, const struct tenant *tenant, const char *id, struct error *err)
{
    struct run *run = engine_find(engine, &engine->runs, id);
    if (run && run->session->tenant == tenant)
        return run;
    error_set(err, ERROR_NOT_FOUND, "the run %.100s has ended, or never was", id);
    return NULL;
}

/* Fails, with the reason, if no group can serve the run. */
static bool check_is_served(const struct run *run, struct error *err)
{
    return run->group || run_find_group(run->engine, &run->record, err);
}

bool engine_describe_run(struct engine *engine, struct tenant *tenant, const char *id, struct run_record *out,
                         const struct served_model **model, struct error *err)
{
    const struct run *run = find_run(engine, tenant, id, err);
    if (!run || !check_is_served(run, err))
        return false;
    *out = run->record;
    *model = run->group->model;
    return true;
}

/* A checkpoint's name is never a file name, but it becomes part of a tinker:// path and of a URL. */
static bool check_name(const char *name, struct error *err)
{
    char clean[NAME_SIZE];
    if (!name[0] || !text_copy(clean, sizeof clean, name))
        return fail(err, ERROR_USER, "a checkpoint's name must have 1 to %d bytes, not %zu", NAME_SIZE - 1,
                    strlen(name));
    text_sanitize(clean);
    return (text_equal(clean, name) && !strpbrk(name, "/?#%") && !text_equal(name, ".") && !text_equal(name, "..")) ||
           fail(err, ERROR_USER,
                "the checkpoint name \"%s\" may not be . or .., nor hold / ? # %% or control characters", name);
}

static bool check_step(const struct run *run, const struct optimizer_settings *settings, struct error *err)
{
    if (settings->optimizer != run->record.lora.optimizer)
        return fail(err, ERROR_USER, "these are parameters of the optimizer %s, and this run was created with %s",
                    optimizer_kind_of(settings->optimizer)->name, optimizer_kind_of(run->record.lora.optimizer)->name);
    return optimizer_check_settings(settings, err);
}

static bool check_request(const struct run *run, const struct request *request, struct error *err)
{
    if (request->kind == REQUEST_TRAIN)
        return train_request_check(&request->training, &run->group->model->config, err);
    if (request->kind == REQUEST_STEP)
        return check_step(run, &request->step, err);
    if (request->kind == REQUEST_LOAD)
        return check_choice(request->load.choice, run->record.lora.optimizer, "this run", err);
    return request->kind != REQUEST_SAVE || check_name(request->save.name, err);
}

/* Encodes a training request together with what its loss needs from records. Fails with ERROR_USER if its spans are at
 * fault. */
static bool encode_training(const struct run *run, struct request *request, struct buffer *out, struct error *err)
{
    struct arena summaries = {0};
    request->training.vision_fingerprint = run->group->model->vision_fingerprint;
    bool ok = provenance_resolve(run, request, &summaries, err) && encode(request, out, err);
    arena_free(&summaries);
    return ok;
}

static void give_loss_notice(struct run *run, const struct loss *loss)
{
    if (!loss_notice(loss) || run->gave_loss_notice)
        return;
    log_warning("run %s: %s", run->record.id, loss_notice(loss));
    run->gave_loss_notice = true;
}

/* Checks the tenant's limit on queued training. A forward_backward that is over it fails, and so does its optim_step.
 * It does not get HTTP status 429, because the SDK would retry for minutes, give up, and then send the optim_step,
 * which would apply an incomplete gradient. */
static bool check_queue(struct run *run, const struct request *request, size_t size, struct error *err)
{
    size_t limit = run->engine->options.queue_limit;
    pthread_mutex_lock(&run->engine->lock);
    bool fits = request->kind != REQUEST_TRAIN || run->session->tenant->queued_bytes + size <= limit;
    pthread_mutex_unlock(&run->engine->lock);
    if (!fits && request_adds_gradient(request))
        unstored_add(&run->unstored, UNSTORED_GRADIENT);
    return fits || fail(err, ERROR_USER,
                        "this key's waiting requests would exceed %s (the server's --queue-limit): wait for some "
                        "results before sending more",
                        text_size((double)limit).text);
}

/* Commits an entry. It is counted as queued first, because the run may answer it as soon as it is committed. */
static bool append(struct run *run, int64_t seq_id, const struct buffer *bytes, int64_t *entry, struct error *err)
{
    activity_count_queued(run, bytes->size);
    bool ok = journal_append(run->engine->store, run->record.number, seq_id, bytes, &run->unstored, entry, err);
    if (!ok)
        activity_count_unstored(run, bytes->size);
    return ok;
}

/* Notes what the run's step lacks without this request. Returns whether a restart would remember that. */
static bool note_unstored(struct run *run, const struct request *request)
{
    if (request_adds_gradient(request) || request_is_step(request))
        unstored_add(&run->unstored, request_is_step(request) ? UNSTORED_STEP : UNSTORED_GRADIENT);
    struct error ignored;
    return unstored_save(run->engine->store, run->record.number, &run->unstored, &ignored);
}

/* Gives a failed future for a request that the journal could not store. That future exists only in memory. The client
 * then goes on, so it gets the future only once a restart would remember what its step lacks. Until then this call
 * fails, and the SDK sends the request again. */
static bool fail_unstored(struct run *run, int64_t seq_id, const char *name, const struct request *request,
                          struct future_id *out, struct error *cause)
{
    error_wrap(cause, "the request could not be stored, and was not carried out");
    if (!note_unstored(run, request))
        return false;
    text_format(out->text, sizeof out->text, UNSTORED_PREFIX "%s", secret_hex(16).text);
    struct error failure = *cause;
    bool added;
    if (!futures_add(run->engine->futures, out->text, run->session->tenant, run->record.id, &added, cause))
        return false;
    activity_count_refused(run, seq_id, name, &failure);
    futures_fail(run->engine->futures, out->text, &failure);
    return true;
}

bool engine_submit(struct engine *engine, struct tenant *tenant, const char *id, int64_t seq_id, const char *name,
                   struct request *request, struct future_id *out, struct error *err)
{
    struct run *run = find_run(engine, tenant, id, err);
    if (!run || !sessions_touch(engine, tenant, run->record.session, err))
        return false;
    int64_t entry = 0, highest = 0;
    if (seq_id > 0 && !journal_find(engine->store, run->record.number, seq_id, &entry, &highest, err))
        return false;
    if (entry) {
        *out = future_of_entry(entry);
        return true;
    }
    if (!check_is_served(run, err)) {
        (void)note_unstored(run, request);
        return false;
    }

    /* A client may never send some seq_ids, so the run does not wait for a gap to be filled. Instead, a request that
     * arrives after one with a higher seq_id is refused. */
    struct request refused = {.kind = REQUEST_REFUSED};
    bool in_order = seq_id == 0 || seq_id > highest ||
                    fail(&refused.refusal, ERROR_USER,
                         "seq_id %" PRId64 " arrived after seq_id %" PRId64 " had been queued", seq_id, highest);
    if (!in_order || !check_request(run, request, &refused.refusal))
        request = &refused;
    /* A request that the server had no memory to read is not bad input, and leaves no gap if it is sent again. */
    if (request->kind == REQUEST_REFUSED && request->refusal.kind == ERROR_SERVER) {
        *err = request->refusal;
        return false;
    }
    struct buffer bytes = {0};
    bool stored =
        request->kind == REQUEST_TRAIN ? encode_training(run, request, &bytes, err) : encode(request, &bytes, err);
    const struct error *refusal = request->kind == REQUEST_REFUSED ? &request->refusal : NULL;
    bool has_bad_spans = !stored && err->kind == ERROR_USER;
    if (has_bad_spans || (stored && !check_queue(run, request, bytes.size, err))) {
        refused.refusal = *err;
        refusal = &refused.refusal;
        bytes.size = 0;
        stored = encode(&refused, &bytes, err);
    }
    stored =
        stored && tenants_check_room(engine, tenant, HELD_REQUESTS, err) && append(run, seq_id, &bytes, &entry, err);
    buffer_free(&bytes);
    if (!stored)
        return fail_unstored(run, seq_id, name, request, out, err);
    if (refusal)
        activity_count_refused(run, seq_id, name, refusal);
    else if (request->kind == REQUEST_TRAIN)
        give_loss_notice(run, &request->training.loss);
    start_entry(run, entry, out);
    return true;
}

bool engine_recall_result(struct engine *engine, struct tenant *tenant, const char *future,
                          struct future_status *status, struct error *err)
{
    struct buffer result = {0};
    char run[ID_SIZE] = "";
    bool pending = false;
    bool ok =
        journal_read_result(engine->store, tenant->name, future_entry_number(future), run, &pending, &result, err) &&
        (result.size == 0 || futures_poll_recalled(engine->futures, future, tenant, run, &result, status, err));
    buffer_free(&result);
    if (!ok || !pending)
        return ok;
    /* A pending entry has no future if its run is not served, or if there was no memory for one. */
    struct run *owner = find_run(engine, tenant, run, err);
    struct error cause;
    if (owner && !check_is_served(owner, &cause))
        return fail(err, ERROR_USER,
                    "this request waits until the server is started with the base model and resources "
                    "that its run needs: %s",
                    cause.message);
    return owner && add_future(owner, future_entry_number(future), err) &&
           fail(err, ERROR_BUSY, "the result is not ready: poll again");
}
