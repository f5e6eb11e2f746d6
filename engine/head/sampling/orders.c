#include "engine/head/sampling/orders.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/text.h"
#include "engine/head/groups/admission.h"
#include "engine/head/sampling/feeders.h"
#include "engine/head/sampling/samplers.h"

#include <inttypes.h>
#include <stdlib.h>

/* Of a tenant's unfinished samples. Past this it is told to wait. */
#define MOST_SAMPLE_BYTES (256 * MIB)
#define ORDER_OVERHEAD (8 * KIB)

void order_destroy(struct order *order)
{
    if (order->sampler)
        order->sampler->users--;
    order->tenant->sample_bytes -= order->size;
    order->tenant->samples -= order->size > 0;
    buffer_free(&order->bytes);
    arena_free(&order->arena);
    free(order);
}

/* Copies the sampling. */
static struct order *order_create(struct tenant *tenant, const struct future_id *future,
                                  struct sampling_params *sampling, struct error *err)
{
    struct order *order = memory_new(1, sizeof *order, err);
    if (!order)
        return NULL;
    order->future = *future;
    order->tenant = tenant;
    struct codec writer = codec_writer(&order->bytes, err), reader = codec_reader(&order->bytes, &order->arena, err);
    if (sampling_params_codec(&writer, sampling) && sampling_params_codec(&reader, &order->decode.job.sampling))
        return order;
    order_destroy(order);
    return NULL;
}

static uint64_t key_of(const struct sample_request *request)
{
    uint64_t key = (uint64_t)request->sampling.prompt_length;
    for (const char *letter = request->sampler; letter && *letter; letter++)
        key = random_at(key, (uint8_t)*letter);
    for (int i = 0; i < request->sampling.prompt_length; i++)
        key = random_at(key, (uint64_t)request->sampling.prompt[i]);
    return key;
}

static bool place(struct group *group, struct sampler *sampler, struct tenant *tenant,
                  const struct sample_request *request, const struct future_id *future, struct error *err)
{
    struct engine *engine = group->engine;
    struct sampling_params sampling = request->sampling;
    if (!sampling_params_resolve(&sampling, &group->model->config, err))
        return false;
    uint64_t key = key_of(request);
    int crashes = marks_crashes(engine->marks, key);
    struct order *order = engine_check_crashes(crashes, err) ? order_create(tenant, future, &sampling, err) : NULL;
    if (!order)
        return false;
    order->key = key;
    order->placed_at = clock_now();
    order->crashes = crashes;
    order->size = order->bytes.size + ORDER_OVERHEAD;
    pthread_mutex_lock(&engine->lock);
    tenant->sample_bytes += order->size;
    tenant->samples++;
    bool ok = !sampler || samplers_place_order(sampler, order, err);
    if (!sampler)
        feeders_add(group->feeders, order);
    if (!ok)
        order_destroy(order);
    pthread_mutex_unlock(&engine->lock);
    return ok;
}

static bool check_backlog(struct engine *engine, const struct tenant *tenant, struct error *err)
{
    pthread_mutex_lock(&engine->lock);
    bool fits = tenant->sample_bytes < MOST_SAMPLE_BYTES;
    pthread_mutex_unlock(&engine->lock);
    return fits || fail(err, ERROR_BUSY, "this key has too many unfinished samples");
}

bool engine_sample(struct engine *engine, struct tenant *tenant, const struct sample_request *request,
                   struct future_id *out, struct error *err)
{
    struct sampler *sampler = request->sampler ? samplers_find(engine, tenant, request->sampler, err) : NULL;
    struct group *group = sampler ? sampler->group
                          : request->sampler
                              ? NULL
                              : admission_choose(engine, &(struct wish){.model = request->base_model}, err);
    if (!group || !check_backlog(engine, tenant, err))
        return false;
    if (sampler && request->has_seq_id)
        text_format(out->text, sizeof out->text, "%s:%s:%" PRIu64, engine->start_id, sampler->record.id,
                    request->seq_id);
    else
        text_format(out->text, sizeof out->text, "%s:%" PRIu64, engine->start_id, workers_new_handle());
    bool added;
    if (!futures_add(engine->futures, out->text, tenant, "", &added, err))
        return false;
    struct error problem;
    if (added && (request->refusal || !place(group, sampler, tenant, request, out, &problem)))
        futures_fail(engine->futures, out->text, request->refusal ? request->refusal : &problem);
    return true;
}

void engine_cancel(struct engine *engine, struct tenant *tenant, const char *future)
{
    struct future_status status;
    struct buffer result = {0};
    struct error err;
    bool pending =
        futures_poll(engine->futures, future, tenant, &status, &result, &err) && status.state == FUTURE_PENDING;
    buffer_free(&result);
    if (!pending || status.run[0])
        return;
    error_set(&err, ERROR_USER, "the request was cancelled");
    futures_fail(engine->futures, future, &err);
    pthread_mutex_lock(&engine->lock);
    for (int i = 0; i < engine->group_count; i++)
        feeders_cancel(engine->groups[i].feeders, tenant, future);
    pthread_mutex_unlock(&engine->lock);
}
