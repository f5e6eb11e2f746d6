#include "api/codec/status_json.h"

#include "base/clock.h"
#include "base/json.h"

#include <math.h>

static json_t *number_or_null(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *describe_tenant(const struct tenant_view *tenant)
{
    uint64_t failures = tenant->failures[FAULT_CLIENT] + tenant->failures[FAULT_SERVER];
    return json_pack("{ss sI sI sI sI sI sI sI sI sI so so}", "name", tenant->name, "queued_requests",
                     (json_int_t)tenant->requests, "queued_bytes", (json_int_t)tenant->queued_bytes, "queued_samples",
                     (json_int_t)tenant->samples, "record_bytes", (json_int_t)tenant->record_bytes, "steps",
                     (json_int_t)tenant->steps, "failed_requests", (json_int_t)failures, "server_failures",
                     (json_int_t)tenant->failures[FAULT_SERVER], "trained_tokens", (json_int_t)tenant->trained.total,
                     "sampled_tokens", (json_int_t)tenant->sampled.total, "trained_per_second",
                     number_or_null(meter_rate(&tenant->trained, clock_now())), "sampled_per_second",
                     number_or_null(meter_rate(&tenant->sampled, clock_now())));
}

static json_t *describe_curve(const struct curve *curve)
{
    json_t *list = json_array();
    for (const struct curve_point *point = curve->points; point < curve->points + curve->count; point++)
        json_list_add(&list, json_pack("[Iooo]", (json_int_t)point->step, number_or_null(point->loss),
                                       number_or_null(point->gradient_norm), number_or_null(point->tokens_per_second)));
    return list;
}

static json_t *describe_run(const struct run_view *run, bool with_curve)
{
    struct curve_point last =
        run->curve.count ? run->curve.points[run->curve.count - 1] : (struct curve_point){0, NAN, NAN, NAN};
    return json_pack("{ss ss ss ss si ss ss sI so? so so so so*}", "id", run->id, "tenant", run->tenant->name,
                     "base_model", run->base_model, "group", run->group, "lora_rank", run->lora_rank, "optimizer",
                     optimizer_kind_of(run->optimizer)->name, "state", run_status_names[run->state], "queued_requests",
                     (json_int_t)run->requests, "step", run->step < 0 ? NULL : json_integer(run->step), "loss",
                     number_or_null(last.loss), "gradient_norm", number_or_null(last.gradient_norm),
                     "tokens_per_second", number_or_null(last.tokens_per_second), "curve",
                     with_curve ? describe_curve(&run->curve) : NULL);
}

json_t *status_json(json_t *job, const struct activity *activity, bool with_curves)
{
    json_t *tenants = json_array(), *runs = json_array();
    for (size_t i = 0; i < activity->tenant_count; i++)
        json_list_add(&tenants, describe_tenant(&activity->tenants[i]));
    for (size_t i = 0; i < activity->run_count; i++)
        json_list_add(&runs, describe_run(&activity->runs[i], with_curves));
    int failures = json_object_set_new(job, "tenants", tenants) + json_object_set_new(job, "runs", runs);
    if (activity->failures_without_key >= 0)
        failures += json_object_set_new(job, "failures_without_key", json_integer(activity->failures_without_key));
    if (failures)
        json_decref(job);
    return failures ? NULL : job;
}
