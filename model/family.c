#include "model/family.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/json_file.h"

/* The build writes FAMILY(NAME) into this header for each line of families.am. */
#define FAMILY(name) extern const struct family name##_family;
#include "model/families/list.h"
#undef FAMILY

static const struct family *const families[] = {
#define FAMILY(name) &name##_family,
#include "model/families/list.h" /* NOLINT(readability-duplicate-include) */
#undef FAMILY
};

static bool allows(const char *given, const char *plain, const char *multimodal)
{
    return !given || text_equal(given, plain) || text_equal(given, multimodal);
}

static void append_name(char *list, size_t size, const char *name)
{
    if (name)
        text_append(list, size, "%s%s", list[0] ? ", " : "", name);
}

bool family_find(const json_t *json, struct model_config *config, struct error *err)
{
    const char *type = json_text_member(json, "model_type", NULL);
    const char *architecture = json_string_value(json_array_get(json_member(json, "architectures"), 0));
    char types[sizeof err->message] = "", architectures[sizeof err->message] = ""; /* the latter of this type */
    for (config->family = 0; config->family < (int)COUNT_OF(families); config->family++) {
        const struct family *family = family_of(config);
        bool has_type = allows(type, family->name.model_type, family->multimodal.model_type);
        if ((type || architecture) && has_type &&
            allows(architecture, family->name.architecture, family->multimodal.architecture))
            return true;
        append_name(types, sizeof types, family_label(config));
        if (type && has_type) {
            append_name(architectures, sizeof architectures, family->name.architecture);
            append_name(architectures, sizeof architectures, family->multimodal.architecture);
        }
    }
    return fail(err, ERROR_USER, "the architecture %s (model_type %s) is not supported; %s: %s",
                architecture ? architecture : "without a name", type ? type : "missing",
                architectures[0] ? "with that model_type, these are" : "these model types are",
                architectures[0] ? architectures : types);
}

const struct family *family_of(const struct model_config *config)
{
    return families[config->family];
}

const char *family_label(const struct model_config *config)
{
    const struct family *family = family_of(config);
    return family->multimodal.model_type ? family->multimodal.model_type : family->name.model_type;
}
