#include "api/codec/metrics.h"

#include "base/memory.h"
#include "base/text.h"

#include <string.h>

/* A list in the status. A metric has one line for each item of its list, labelled with these fields of the item. */
struct metric_source {
    const char *list; /* NULL if the one item is the status itself */
    struct label {
        const char *name, *field;
    } labels[5];
};

static const struct metric_source server = {NULL};
static const struct metric_source tenants = {"tenants", {{"tenant", "name"}}};
static const struct metric_source runs = {"runs", {{"run", "id"}, {"tenant", "tenant"}, {"model", "base_model"}}};
static const struct metric_source replicas = {
    "replicas", {{"replica", "index"}, {"group", "group"}, {"model", "model"}, {"state", "state"}}};

static const struct metric {
    const char *name;
    const struct metric_source *source;
    const char *field; /* the item's field that holds the value; NULL if the value is always 1 */
    const char *help;
} metrics[] = {
    {"replica_state", &replicas, NULL, "1 for the state that the replica is in."},
    {"queued_requests", &tenants, "queued_requests", "Requests of runs that have not been answered."},
    {"queued_bytes", &tenants, "queued_bytes", "Their size in the journal."},
    {"queued_samples", &tenants, "queued_samples", "Requests for samples that have not been answered."},
    {"record_bytes", &tenants, "record_bytes", "The size of what samplers have recorded for stable_reinforce."},
    {"steps_total", &tenants, "steps", "Optimizer steps."},
    {"failed_requests_total", &tenants, "failed_requests", "Requests that were refused, or failed later."},
    {"server_failures_total", &tenants, "server_failures", "The failed requests that were the server's fault."},
    {"failures_without_key_total", &server, "failures_without_key", "Failed requests that had no valid key."},
    {"trained_tokens_total", &tenants, "trained_tokens", "Tokens of forward and forward_backward, as submitted."},
    {"sampled_tokens_total", &tenants, "sampled_tokens", "Tokens that were drawn."},
    {"run_step", &runs, "step", "The optimizer's number of steps."},
    {"run_loss", &runs, "loss", "The mean loss of the last step."},
    {"run_gradient_norm", &runs, "gradient_norm", "The last step's gradient norm, before clipping."},
    {"run_tokens_per_second", &runs, "tokens_per_second", "The speed of the last step."},
};

static bool append(struct buffer *out, const char *text, struct error *err)
{
    return buffer_append(out, text, strlen(text), err);
}

/* Appends a number, or a string with the escapes that a label needs. */
static bool append_value(struct buffer *out, const json_t *value, struct error *err)
{
    char number[32];
    text_format(number, sizeof number, json_is_integer(value) ? "%.0f" : "%.9g", json_number_value(value));
    for (const char *at = json_is_string(value) ? json_string_value(value) : number; *at; at++)
        if ((strchr("\"\\\n", *at) && !append(out, "\\", err)) || !buffer_append(out, *at == '\n' ? "n" : at, 1, err))
            return false;
    return true;
}

static bool append_line(struct buffer *out, const struct metric *metric, const json_t *item, struct error *err)
{
    const json_t *value = metric->field ? json_object_get(item, metric->field) : NULL;
    if (metric->field && (!value || json_is_null(value)))
        return true;
    bool ok = append(out, "tinkerd_", err) && append(out, metric->name, err);
    for (const struct label *label = metric->source->labels; ok && label->name; label++)
        ok = append(out, label == metric->source->labels ? "{" : ",", err) && append(out, label->name, err) &&
             append(out, "=\"", err) && append_value(out, json_object_get(item, label->field), err) &&
             append(out, "\"", err);
    return ok && append(out, metric->source->labels[0].name ? "} " : " ", err) &&
           (value ? append_value(out, value, err) : append(out, "1", err)) && append(out, "\n", err);
}

bool metrics_write(const json_t *status, struct buffer *out, struct error *err)
{
    bool ok = true;
    for (const struct metric *metric = metrics; ok && metric < metrics + COUNT_OF(metrics); metric++) {
        char heading[256];
        text_format(heading, sizeof heading, "# HELP tinkerd_%s %s\n# TYPE tinkerd_%s %s\n", metric->name, metric->help,
                    metric->name, text_ends_with(metric->name, "_total") ? "counter" : "gauge");
        ok = append(out, heading, err);
        if (!metric->source->list)
            ok = ok && append_line(out, metric, status, err);
        const json_t *items = metric->source->list ? json_object_get(status, metric->source->list) : NULL;
        for (size_t i = 0; ok && i < json_array_size(items); i++)
            ok = append_line(out, metric, json_array_get(items, i), err);
    }
    return ok;
}
