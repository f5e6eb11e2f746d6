#include "engine/head/sampling/requests.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/secret.h"
#include "base/text.h"
#include "engine/head/groups/admission.h"
#include "engine/head/sampling/decode_scheduler.h"
#include "engine/head/sampling/samplers.h"
#include "engine/head/sampling/shared_samplers.h"
#include "engine/head/sampling/stream_state.h"

#include <inttypes.h>
#include <stdlib.h>

/* The limit on the size of a tenant's pending samples. Past it, the client is told to try again later. */
#define MAX_PENDING_BYTES_PER_TENANT (256 * MIB)
#define SAMPLE_OVERHEAD (8 * KIB) /* counted for each pending sample, on top of its encoded parameters */

/* The default for a tenant's results: enough for a full batch of completions of 131,072 tokens. */
#define RESULT_MEMORY_PER_REPLICA (256 * MIB)

static void free_sample(struct pending_sample *pending)
{
    stream_state_release(pending->stream);
    partial_result_free(&pending->result);
    buffer_free(&pending->bytes);
    arena_free(&pending->arena);
    free(pending);
}

void pending_sample_unlist(struct pending_sample *pending)
{
    if (pending->is_wanted)
        table_remove(&pending->group->engine->samples, pending->future.text);
    pending->is_wanted = false;
}

void pending_sample_give_error(const struct pending_sample *pending, const struct error *cause)
{
    if (pending->stream)
        stream_state_fail(pending->stream, cause);
    else
        futures_fail(pending->group->engine->futures, pending->future.text, cause);
}

void pending_sample_count_failure(const struct pending_sample *pending, const struct error *cause)
{
    if (!pending->stream)
        activity_count_failed_sample(pending->group, pending->tenant, pending->sampler_id, cause);
}

void pending_sample_fail(const struct pending_sample *pending, const struct error *cause)
{
    pending_sample_count_failure(pending, cause);
    pending_sample_give_error(pending, cause);
}

void pending_sample_destroy(struct pending_sample *pending)
{
    pending_sample_unlist(pending);
    recorder_abandon(pending);
    if (pending->sampler)
        samplers_detach(pending);
    pending->tenant->sample_bytes -= pending->size;
    pending->tenant->samples--;
    free_sample(pending);
}

/* Hashes the name of the weights, which may be NULL, and the prompt. */
static uint64_t crash_key_of(const char *weights, const struct sampling_params *sampling)
{
    uint64_t key = (uint64_t)sampling->prompt_length + input_images_hash(sampling->images, 0, sampling->prompt_length);
    for (const char *letter = weights; letter && *letter; letter++)
        key = random_at(key, (uint8_t)*letter);
    for (int i = 0; i < sampling->prompt_length; i++)
        key = random_at(key, (uint64_t)sampling->prompt[i]);
    return key;
}

/* Checks the sampling parameters, and makes a deep copy of them by writing them to a buffer and reading them back.
 * `weights` is a name for the weights that is the same after a restart, or NULL for the base model. */
static struct pending_sample *pending_sample_create(struct group *group, struct tenant *tenant, const char *weights,
                                                    const struct future_id *future, struct sampling_params sampling,
                                                    struct error *err)
{
    if (!sampling_params_resolve(&sampling, &group->model->config, err))
        return NULL;
    uint64_t key = crash_key_of(weights, &sampling);
    int crashes = crash_counters_get(group->engine->crash_counters, key);
    struct pending_sample *pending = engine_check_crashes(crashes, err) ? memory_new(1, sizeof *pending, err) : NULL;
    if (!pending)
        return NULL;
    *pending = (struct pending_sample){.future = *future,
                                       .tenant = tenant,
                                       .group = group,
                                       .submitted_at = clock_now(),
                                       .crash_key = key,
                                       .crashes = crashes};
    struct codec writer = codec_writer(&pending->bytes, err),
                 reader = codec_reader(&pending->bytes, &pending->arena, err);
    if (sampling_params_codec(&writer, &sampling) && sampling_params_codec(&reader, &pending->item.request.sampling)) {
        pending->size = pending->bytes.size + SAMPLE_OVERHEAD;
        return pending;
    }
    free_sample(pending);
    return NULL;
}

/* Returns a size that the sample's encoded result cannot exceed. */
static size_t max_result_size(const struct sampling_params *sampling)
{
    size_t cell = sizeof(int32_t) + sizeof(float), fields = 64;
    size_t completion = fields + (size_t)sampling->max_tokens * (1 + (size_t)sampling->completion_top) * cell;
    size_t scored = sampling->first_scored > 0 ? (size_t)MAX(sampling->prompt_length - sampling->first_scored, 0) : 0;
    size_t cells = scored * (size_t)sampling->prompt_top + (size_t)sampling->targets.count +
                   (size_t)sampling->prompt_length * (size_t)sampling->alternatives;
    size_t per_position =
        (sampling->scores_prompt ? sizeof(float) : 0) + (sampling->targets.width ? sizeof(int32_t) : 0);
    return 4 * fields + (size_t)sampling->completion_count * completion + cells * cell +
           (size_t)sampling->prompt_length * per_position;
}

/* With the engine's lock held, passes on a sample whose result has room. */
static void start(struct pending_sample *pending)
{
    if (pending->sampler)
        samplers_submit(pending);
    else
        decode_scheduler_add(pending->group->decode_scheduler, pending);
}

static void backlog_task(void *owner)
{
    struct engine *engine = owner;
    for (bool more = true; more;) {
        pthread_mutex_lock(&engine->lock);
        struct pending_sample *pending = engine->stopping ? NULL : futures_take_startable(engine->futures);
        more = pending != NULL;
        if (pending) {
            TAILQ_REMOVE(&pending->tenant->backlog, pending, link);
            start(pending);
        }
        pthread_mutex_unlock(&engine->lock);
    }
}

static void wake_backlog_task(void *context)
{
    struct engine *engine = context;
    tasks_wake(engine->tasks, &engine->backlog_task);
}

void requests_start(struct engine *engine)
{
    size_t limit = engine->options.result_memory;
    for (int i = 0; !engine->options.result_memory && i < engine->group_count; i++)
        limit += (size_t)engine->groups[i].scaling.count * RESULT_MEMORY_PER_REPLICA;
    engine->backlog_task = (struct task){.function = backlog_task, .owner = engine};
    futures_limit_results(engine->futures, limit, wake_backlog_task, engine);
}

void requests_drop_backlogs(struct engine *engine)
{
    struct tenant *tenant;
    table_foreach (tenant, &engine->tenants) {
        for (struct pending_sample *pending = TAILQ_FIRST(&tenant->backlog), *next; pending; pending = next) {
            next = TAILQ_NEXT(pending, link);
            pending_sample_destroy(pending);
        }
    }
}

/* With the engine's lock held, puts the sample where cancellation finds it. Its session may have finished since the
 * request began, and would then be freed under it. */
static bool list_sample(struct pending_sample *pending, struct error *err)
{
    if (pending->session && pending->session->finished)
        return fail(err, ERROR_NOT_FOUND, "the session %s has finished", pending->session->id);
    pending->is_wanted = table_add(&pending->group->engine->samples, pending->future.text, pending, err);
    return pending->is_wanted;
}

/* Takes over a new sample, whose future has been added. `sampler` may be NULL. */
static bool submit(struct pending_sample *pending, struct sampler *sampler, struct error *err)
{
    struct engine *engine = pending->group->engine;
    struct tenant *tenant = pending->tenant;
    size_t result_size = max_result_size(&pending->item.request.sampling);
    text_copy(pending->sampler_id, sizeof pending->sampler_id, sampler ? sampler->record.id : "");
    pending->session = sampler ? sampler->session : NULL;
    pthread_mutex_lock(&engine->lock);
    tenant->sample_bytes += pending->size;
    tenant->samples++;
    bool ok = list_sample(pending, err) && (!sampler || samplers_attach(sampler, pending, err));
    if (!ok)
        pending_sample_destroy(pending);
    else if (futures_reserve(engine->futures, pending->future.text, result_size, pending->stream, pending))
        start(pending);
    else
        TAILQ_INSERT_TAIL(&tenant->backlog, pending, link);
    pthread_mutex_unlock(&engine->lock);
    return ok;
}

static bool check_backlog(struct engine *engine, const struct tenant *tenant, struct error *err)
{
    pthread_mutex_lock(&engine->lock);
    bool fits = tenant->sample_bytes < MAX_PENDING_BYTES_PER_TENANT;
    pthread_mutex_unlock(&engine->lock);
    return fits || fail(err, ERROR_BUSY, "this key has too many unfinished samples");
}

/* sequences/provenance.h relies on the form of this id. */
static struct future_id name_future(const struct engine *engine, const struct sampler *sampler,
                                    const struct sample_request *request)
{
    struct future_id id;
    bool by_seq_id = sampler && request->has_seq_id;
    text_format(id.text, sizeof id.text, "%s:%s:%s%" PRIu64, engine->start_id, sampler ? sampler->record.id : "base",
                by_seq_id ? "" : "unnumbered-", by_seq_id ? request->seq_id : workers_new_handle());
    return id;
}

static bool submit_request(struct group *group, struct sampler *sampler, struct tenant *tenant,
                           const struct sample_request *request, const struct future_id *future, struct error *err)
{
    if (request->sampling.records && !sampler)
        return fail(err, ERROR_USER,
                    "record_stability_info needs a sampling_session_id, since a record belongs to a session");
    struct pending_sample *pending =
        pending_sample_create(group, tenant, request->sampler, future, request->sampling, err);
    return pending && submit(pending, sampler, err);
}

/* Also gives the request's sampler, or NULL if it names none. */
static struct group *find_group(struct engine *engine, struct tenant *tenant, const struct sample_request *request,
                                struct sampler **sampler, struct error *err)
{
    *sampler = request->sampler ? samplers_find(engine, tenant, request->sampler, err) : NULL;
    if (request->sampler)
        return *sampler ? (*sampler)->group : NULL;
    return admission_choose_group(engine, &(struct group_constraints){.model = request->base_model}, err);
}

const struct served_model *engine_sample_model(struct engine *engine, struct tenant *tenant,
                                               const struct sample_request *request, struct error *err)
{
    struct sampler *sampler;
    const struct group *group = find_group(engine, tenant, request, &sampler, err);
    return group ? group->model : NULL;
}

bool engine_sample(struct engine *engine, struct tenant *tenant, const struct sample_request *request,
                   struct future_id *out, struct error *err)
{
    struct sampler *sampler;
    struct group *group = find_group(engine, tenant, request, &sampler, err);
    if (!group || !check_backlog(engine, tenant, err))
        return false;
    *out = name_future(engine, sampler, request);
    bool added;
    if (!futures_add(engine->futures, out->text, tenant, "", &added, err))
        return false;
    struct error problem;
    if (added && (request->refusal || !submit_request(group, sampler, tenant, request, out, &problem))) {
        const struct error *cause = request->refusal ? request->refusal : &problem;
        activity_count_failed_sample(group, tenant, request->sampler, cause);
        futures_fail(engine->futures, out->text, cause);
    }
    return true;
}

/* The streams of one request hold their memory until the last has ended, so they must all fit at once. */
static bool check_fit_together(struct engine *engine, const struct stream_request *request, struct error *err)
{
    size_t size = 0;
    for (int i = 0; i < request->count; i++)
        size += max_result_size(&request->samples[i]);
    return futures_fit_together(engine->futures, request->count, size) ||
           fail(err, ERROR_USER,
                "the results of its %d prompts may take %s, more than half of --result-memory: send fewer at once",
                request->count, text_size((double)size).text);
}

/* Sending a request again does not help if its own samples, of `size` bytes so far, fill the tenant's backlog. */
static bool check_own_size(size_t size, struct error *err)
{
    return size < MAX_PENDING_BYTES_PER_TENANT ||
           fail(err, ERROR_USER,
                "its prompts take more than %s, each with its own copy of stop and logit_bias: send fewer at once",
                text_size(MAX_PENDING_BYTES_PER_TENANT).text);
}

bool engine_open_streams(struct engine *engine, struct tenant *tenant, const struct stream_request *request,
                         struct sample_stream **out, struct error *err)
{
    const struct named_weights *weights = request->weights;
    struct sampler *sampler = weights->file[0] ? shared_samplers_get(engine, tenant, weights, err) : NULL;
    bool ok = (sampler || !weights->file[0]) && check_fit_together(engine, request, err), added;
    size_t size = 0;
    for (int i = 0; ok && i < request->count; i++) {
        struct future_id future;
        text_format(future.text, sizeof future.text, "stream-%s", secret_hex(16).text);
        struct pending_sample *pending = check_own_size(size, err) && check_backlog(engine, tenant, err)
                                             ? pending_sample_create(&engine->groups[weights->group], tenant,
                                                                     weights->path, &future, request->samples[i], err)
                                             : NULL;
        size += pending ? pending->size : 0;
        out[i] = pending ? stream_state_create(pending, request->wakes_for_tokens, err) : NULL;
        ok = out[i] && futures_add(engine->futures, future.text, tenant, "", &added, err);
        if (pending && !ok)
            free_sample(pending);
        ok = ok && submit(pending, sampler, err);
    }
    return ok;
}
