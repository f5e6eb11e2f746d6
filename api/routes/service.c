/* What a client asks of the server itself. */
#include "api/routes/routes.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

bool route_health(struct exchange *exchange, struct error *err)
{
    return exchange_respond(exchange, 200, json_pack("{ss}", "status", "ok"), err);
}

/* With parallel chunks off, a run's requests arrive in the order of their seq_ids, and no gap need be waited for. */
bool route_client_config(struct exchange *exchange, struct error *err)
{
    static const char *const switched_off[] = {
        "parallel_fwdbwd_chunks",  "use_pyqwest_transport",       "pjwt_auth_enabled",
        "proto_compress_fwdbwd",   "sample_use_retrieve_futures", "sample_join_sampling_session",
        "custom_loss_server_side",
    };
    json_t *flags = json_pack("{si}", "billing_exception_max_pause_duration_sec", 30 * 24 * 3600); /* for the gateway */
    for (size_t i = 0; i < COUNT_OF(switched_off); i++) {
        if (json_object_set_new(flags, switched_off[i], json_false()) != 0) {
            json_decref(flags);
            flags = NULL;
        }
    }
    return exchange_respond(exchange, 200, flags, err);
}

bool route_dynamic_config(struct exchange *exchange, struct error *err)
{
    return exchange_respond(exchange, 200, json_pack("{sb}", "sample_cancel_enabled", true), err);
}

bool route_hosted_only(struct exchange *exchange, struct error *err)
{
    (void)exchange;
    return fail(err, ERROR_NOT_FOUND,
                "only hosted Tinker has accounts, billing, audit logs and traces; this server is tinkerd");
}

bool route_nothing(struct exchange *exchange, struct error *err)
{
    return exchange_respond(exchange, 200, json_object(), err);
}

/* The events are discarded. Without this route the SDK would send them again every second. */
bool route_telemetry(struct exchange *exchange, struct error *err)
{
    return exchange_respond(exchange, 200, json_pack("{ss}", "status", "accepted"), err);
}

static bool lists_model(const json_t *models, const char *name)
{
    for (size_t i = 0; i < json_array_size(models); i++)
        if (text_equal(json_string_value(json_object_get(json_array_get(models, i), "model_name")), name))
            return true;
    return false;
}

bool route_capabilities(struct exchange *exchange, struct error *err)
{
    json_t *models = json_array();
    const struct served_model *model;
    for (int group = 0; (model = engine_model(exchange->engine, group)); group++)
        for (const char *const *name = model->names; *name; name++)
            if (!lists_model(models, *name))
                json_list_add(&models, json_pack("{ss si sb sb}", "model_name", *name, "max_context_length",
                                                 model->config.context_length, "trainable", true, "sampleable", true));
    return exchange_respond(exchange, 200, json_pack("{so}", "supported_models", models), err);
}
