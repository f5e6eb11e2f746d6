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

static bool is_setting(const struct optimizer_kind *kind, const char *key)
{
    for (int i = 0; i < OPTIMIZER_MAX_SETTINGS && kind->settings[i].name; i++)
        if (text_equal(key, kind->settings[i].name))
            return true;
    return false;
}

/* Refuses unknown fields. The SDK passes on any that it is given here, and each would be meant to change the result.
 * Besides its type, a config has a version, and a step has settings. */
static bool check_fields(json_t *object, const char *name, const struct optimizer_kind *kind, bool is_step,
                         struct error *err)
{
    for (void *field = json_object_iter(object); field; field = json_object_iter_next(object, field)) {
        const char *key = json_object_iter_key(field);
        bool is_known = text_equal(key, "type") || (is_step ? is_setting(kind, key) : text_equal(key, "version"));
        if (!is_known && json_member(object, key))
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
    int supported = MAX(kind->version, 1), version = supported; /* an optimizer without versions has only a first */
    return check_fields(config, "optimizer_config", kind, false, err) &&
           field_int(config, "version", INT_MIN, INT_MAX, &version, err) &&
           (version == supported ||
            fail(err, ERROR_USER, "version %d of the optimizer %s is not supported: this server has version %d",
                 version, kind->name, supported));
}

json_t *optimizers_config_json(enum optimizer_id optimizer)
{
    const struct optimizer_kind *kind = optimizer_kind_of(optimizer);
    return kind->version > 0 ? json_pack("{ss si}", "type", kind->name, "version", kind->version)
                             : json_pack("{ss}", "type", kind->name);
}

/* A setting that is not given keeps its value in `settings`. */
static bool read_settings(const json_t *given, struct optimizer_settings *settings, struct error *err)
{
    for (int i = 0; i < optimizer_setting_count(settings->optimizer); i++) {
        const char *key = optimizer_kind_of(settings->optimizer)->settings[i].name;
        /* The SDK sends NaN and infinity as null, which must not be mistaken for "use the default". */
        if (json_is_null(json_object_get(given, key)))
            return fail(err, ERROR_USER, "%s must be a finite number", key);
        if ((isnan(settings->values[i]) && !field_require(given, key, err)) ||
            !field_number(given, key, &settings->values[i], err))
            return false;
    }
    return true;
}

/* Beside adam_params, optimizer_params may only repeat what those say, since neither may be ignored. */
static bool check_agrees(const json_t *typed, const struct optimizer_settings *adam, struct error *err)
{
    struct optimizer_settings repeated = *adam;
    if (!read_settings(typed, &repeated, err))
        return false;
    for (int i = 0; i < optimizer_setting_count(adam->optimizer); i++)
        if (repeated.values[i] != adam->values[i])
            return fail(err, ERROR_USER, "adam_params and optimizer_params differ in %s: give only one of the two",
                        optimizer_kind_of(adam->optimizer)->settings[i].name);
    return true;
}

bool optimizers_read_step(const json_t *body, struct optimizer_settings *out, struct error *err)
{
    json_t *adam = NULL, *typed = NULL;
    enum optimizer_id optimizer = OPTIMIZER_ADAMW;
    if (!field_object(body, "adam_params", &adam, err) || !field_object(body, "optimizer_params", &typed, err))
        return false;
    if (typed && (!read_type(typed, "optimizer_params", &optimizer, err) ||
                  !check_fields(typed, "optimizer_params", optimizer_kind_of(optimizer), true, err)))
        return false;
    *out = optimizer_default_settings(optimizer);
    if (!adam)
        return typed ? read_settings(typed, out, err) : field_require(body, "adam_params", err);
    if (optimizer != OPTIMIZER_ADAMW)
        return fail(err, ERROR_USER, "adam_params cannot go with the optimizer_params of %s: give only one of the two",
                    optimizer_kind_of(optimizer)->name);
    return read_settings(adam, out, err) && (!typed || check_agrees(typed, out, err));
}
