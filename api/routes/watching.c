/* The status page, the status that it shows, and the metrics. */
#include "api/codec/activity.h"
#include "api/codec/fields.h"
#include "api/codec/metrics.h"
#include "api/page/files.h"
#include "api/routes/routes.h"

#include <string.h>

static json_t *look(struct exchange *exchange, bool with_curves, struct error *err)
{
    struct activity activity;
    if (!activity_look(exchange->engine, exchange->tenant, &exchange->arena, &activity, err))
        return NULL;
    json_t *status = activity_json(exchange->service->describe_job(exchange->service->context), &activity, with_curves);
    if (!status)
        error_set(err, ERROR_SERVER, "out of memory");
    return status;
}

bool route_status(struct exchange *exchange, struct error *err)
{
    int curves = 0;
    json_t *status = field_int(exchange->json, "curves", 0, 1, &curves, err) ? look(exchange, curves, err) : NULL;
    return status && exchange_respond(exchange, 200, status, err);
}

static bool respond_as(struct exchange *exchange, const char *type)
{
    exchange->status = 200;
    exchange->content_type = type;
    return true;
}

bool route_metrics(struct exchange *exchange, struct error *err)
{
    json_t *status = look(exchange, false, err);
    bool ok = status && metrics_write(status, &exchange->response, err) && respond_as(exchange, METRICS_TYPE);
    json_decref(status);
    return ok;
}

static bool respond_file(struct exchange *exchange, const unsigned char *text, const char *type, struct error *err)
{
    return buffer_append(&exchange->response, text, strlen((const char *)text), err) && respond_as(exchange, type);
}

bool route_page(struct exchange *exchange, struct error *err)
{
    return respond_file(exchange, page_html, "text/html; charset=utf-8", err);
}

bool route_page_style(struct exchange *exchange, struct error *err)
{
    return respond_file(exchange, page_css, "text/css; charset=utf-8", err);
}

bool route_page_script(struct exchange *exchange, struct error *err)
{
    return respond_file(exchange, page_js, "text/javascript; charset=utf-8", err);
}
