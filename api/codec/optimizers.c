#include "api/codec/optimizers.h"

#include "api/codec/fields.h"
#include "base/json.h"
#include "base/text.h"

#include <limits.h>
#include <math.h>

static bool read_type(const json_t *object, const char *key, enum optimizer_id *out, struct error *err)
{
    const char *type = NULL;
    return (field_require(object, "type", err) && field_text(object, "type", &type, err))
               ? optimizer_find(type, out, err)
               : fail_within(err, "%s", key);
}

static bool is_config_field(const struct optimizer_kind *kind, const char *key)
{
    return kind->version > 0 && text_equal(key, "version");
}

static bool is_setting(const struct optimizer_kind *kind, const char *key)
{
    for (int i = 0; i < OPTIMIZER_MAX_SETTINGS && kind->settings[i].name; i++)
        if (text_equal(key, kind->settings[i].name))
            return true;
    return false;
}

/* The SDK passes on any field that it is given here, and each would be meant to change the result. */
static bool check_fields(json_t *object, const char *name, const struct optimizer_kind *kind,
                         bool (*is_known)(const struct optimizer_kind *, const char *), struct error *err)
{
    for (void *field = json_object_iter(object); field; field = json_object_iter_next(object, field)) {
        const char *key = json_object_iter_key(field);
        if (!text_equal(key, "type") && !is_known(kind, key) && json_member(object, key))
            return fail(err, ERROR_USER, "%s: the optimizer %s has no setting %.40s", name, kind->name, key);
    }
    return true;
}

bool optimizers_read_config(const json_t *body, struct optimizer_choice *out, struct error *err)
{
    json_t *config = NULL;
    if (!field_object(body, "optimizer_config", &config, err))
        return false;
    *out = (struct optimizer_choice){.is_given = config != NULL};
    if (!config)
        return true;
    if (!read_type(config, "optimizer_config", &out->optimizer, err))
        return false;
    const struct optimizer_kind *kind = optimizer_kind_of(out->optimizer);
    int version = kind->version;
    return check_fields(config, "optimizer_config", kind, is_config_field, err) &&
           field_int(config, "version", INT_MIN, INT_MAX, &version, err) &&
           (version == kind->version ||
            fail(err, ERROR_USER, "version %d of the optimizer %s is not supported: this server has version %d",
                 version, kind->name, kind->version));
}

json_t *optimizers_config_json(enum optimizer_id optimizer)
{
    const struct optimizer_kind *kind = optimizer_kind_of(optimizer);
    return kind->version > 0 ? json_pack("{ss si}", "type", kind->name, "version", kind->version)
                             : json_pack("{ss}", "type", kind->name);
}

static bool read_settings(const json_t *given, enum optimizer_id optimizer, struct optimizer_settings *out,
                          struct error *err)
{
    *out = optimizer_default_settings(optimizer);
    for (int i = 0; i < optimizer_setting_count(optimizer); i++) {
        const char *key = optimizer_kind_of(optimizer)->settings[i].name;
        /* The SDK sends NaN and infinity as null, which must not be mistaken for "use the default". */
        if (json_is_null(json_object_get(given, key)))
            return fail(err, ERROR_USER, "%s must be a finite number", key);
        if ((isnan(out->values[i]) && !field_require(given, key, err)) ||
            !field_number(given, key, &out->values[i], err))
            return false;
    }
    return true;
}

bool optimizers_read_step(const json_t *body, struct optimizer_settings *out, struct error *err)
{
    json_t *adam = NULL, *typed = NULL;
    if (!field_object(body, "adam_params", &adam, err) || !field_object(body, "optimizer_params", &typed, err))
        return false;
    if (!typed)
        return field_require(body, "adam_params", err) && read_settings(adam, OPTIMIZER_ADAMW, out, err);
    enum optimizer_id optimizer = OPTIMIZER_ADAMW;
    return read_type(typed, "optimizer_params", &optimizer, err) &&
           (!adam || fail(err, ERROR_USER, "give either adam_params or optimizer_params, not both")) &&
           check_fields(typed, "optimizer_params", optimizer_kind_of(optimizer), is_setting, err) &&
           read_settings(typed, optimizer, out, err);
}
