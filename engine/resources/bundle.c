#include "engine/resources/bundle.h"

#include "base/memory.h"
#include "base/text.h"

#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <sys/param.h>

enum { CPU, GPU, MEMORY, BUILT_IN };
static const char *const built_in_names[BUILT_IN] = {"cpu", "gpu", "memory"};

/* A bundle's resources are indexed with the built-in ones first, and then the custom ones. */
static const char *name_at(const struct bundle *bundle, int index)
{
    return index < BUILT_IN ? built_in_names[index] : bundle->custom[index - BUILT_IN].name;
}

static int64_t amount_at(const struct bundle *bundle, int index)
{
    return index < BUILT_IN ? (int64_t[]){bundle->cpu, bundle->gpu, bundle->memory}[index]
                            : bundle->custom[index - BUILT_IN].amount;
}

/* Returns how much `bundle` has of the resource that is at `index` in `other`. */
static int64_t matching_amount(const struct bundle *bundle, const struct bundle *other, int index)
{
    return index < BUILT_IN ? amount_at(bundle, index) : bundle_get(bundle, name_at(other, index));
}

bool bundle_amount_from_number(double number, int64_t *out, struct error *err)
{
    if (number != 0 && !(number >= 0.0001 && number <= 1e9))
        return fail(err, ERROR_USER, "it must be 0, or a number from 0.0001 to 1000000000");
    *out = llround(number * AMOUNT_ONE);
    return true;
}

/* Returns the index of the custom resource with this name, or custom_count if there is none. */
static int find_custom(const struct bundle *bundle, const char *name)
{
    int index = 0;
    while (index < bundle->custom_count && !text_equal(bundle->custom[index].name, name))
        index++;
    return index;
}

int64_t bundle_get(const struct bundle *bundle, const char *name)
{
    int index = find_custom(bundle, name);
    return index < bundle->custom_count ? bundle->custom[index].amount : 0;
}

static int64_t *find_or_add(struct bundle *bundle, const char *name)
{
    int index = find_custom(bundle, name);
    if (index == MAX_CUSTOM_RESOURCES)
        return NULL;
    if (index == bundle->custom_count)
        text_copy(bundle->custom[bundle->custom_count++].name, RESOURCE_NAME_SIZE, name);
    return &bundle->custom[index].amount;
}

bool bundle_set(struct bundle *bundle, const char *name, int64_t amount, struct error *err)
{
    for (int i = 0; i < BUILT_IN; i++)
        if (strcasecmp(name, built_in_names[i]) == 0)
            return fail(err, ERROR_USER, "%s is not a custom resource: give it as the key \"%s\" of a group's bundle",
                        name, built_in_names[i]);
    if (!name[0] || strlen(name) >= RESOURCE_NAME_SIZE)
        return fail(err, ERROR_USER, "a resource's name must have 1 to %d bytes", RESOURCE_NAME_SIZE - 1);
    int64_t *amount_field = find_or_add(bundle, name);
    if (amount_field)
        *amount_field = amount;
    return amount_field || fail(err, ERROR_USER, "there may be %d custom resources at most", MAX_CUSTOM_RESOURCES);
}

/* Parses JSON. Text that is in quotes but is not valid JSON gives the string between the quotes. */
static json_t *parse_quoted_json(const char *text)
{
    size_t length = strlen(text);
    json_t *json = json_loadb(text, length, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL);
    if (!json && length >= 2 && strchr("'\"", text[0]) && text[length - 1] == text[0])
        json = json_stringn(text + 1, length - 2);
    return json;
}

bool bundle_parse(struct bundle *bundle, const char *text, struct error *err)
{
    json_t *json = parse_quoted_json(text), *value;
    while (json_is_string(json)) {
        json_t *inner = parse_quoted_json(json_string_value(json));
        json_decref(json);
        json = inner;
    }
    bool ok =
        json_is_object(json) || fail(err, ERROR_USER, "it must be a map of names to amounts, such as {\"h100\": 1}");
    const char *name;
    json_object_foreach (json, name, value) {
        int64_t amount;
        ok = ok &&
             (bundle_amount_from_number(json_is_number(value) ? json_number_value(value) : NAN, &amount, err) ||
              fail_within(err, "%.60s", name)) &&
             bundle_set(bundle, name, amount, err);
    }
    json_decref(json);
    return ok;
}

bool bundle_is_empty(const struct bundle *bundle)
{
    for (int i = 0; i < BUILT_IN + bundle->custom_count; i++)
        if (amount_at(bundle, i) != 0)
            return false;
    return true;
}

bool bundle_add(struct bundle *bundle, const struct bundle *other, int64_t times)
{
    bundle->cpu += times * other->cpu;
    bundle->gpu += times * other->gpu;
    bundle->memory += times * other->memory;
    for (const struct resource *each = other->custom; each < other->custom + other->custom_count; each++) {
        int64_t unused = 0, *amount_field = each->amount ? find_or_add(bundle, each->name) : &unused;
        if (!amount_field)
            return false;
        *amount_field += times * each->amount;
    }
    return true;
}

int bundle_fit_count(const struct bundle *total, const struct bundle *part)
{
    int64_t times = INT_MAX;
    for (int i = 0; i < BUILT_IN + part->custom_count; i++)
        if (amount_at(part, i) > 0)
            times = MIN(times, MAX(matching_amount(total, part, i), 0) / amount_at(part, i));
    return (int)times;
}

int bundle_cover_count(const struct bundle *total, const struct bundle *part)
{
    int64_t times = 0;
    for (int i = 0; i < BUILT_IN + part->custom_count; i++)
        if (amount_at(part, i) > 0)
            times = MAX(times, CEIL_DIV(matching_amount(total, part, i), amount_at(part, i)));
    return (int)MIN(times, INT_MAX);
}

struct bundle_text bundle_text(const struct bundle *bundle, const struct bundle *only)
{
    struct bundle_text out = {""};
    const struct bundle *shown = only ? only : bundle;
    for (int i = 0; i < BUILT_IN + shown->custom_count; i++) {
        double amount = (double)matching_amount(bundle, shown, i);
        if (amount_at(shown, i) == 0)
            continue;
        text_append(out.text, sizeof out.text, "%s%s ", out.text[0] ? ", " : "", name_at(shown, i));
        if (i == MEMORY)
            text_append(out.text, sizeof out.text, "%s", text_size(amount).text);
        else
            text_append(out.text, sizeof out.text, "%.10g", amount / AMOUNT_ONE);
    }
    return out.text[0] ? out : (struct bundle_text){"nothing"};
}
