/* Amounts of resources: what one rank needs, what a host has, or what a run asks for. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

/* Amounts are in fixed point, so that giving back what was taken restores a total exactly. Memory is in bytes. */
#define AMOUNT_ONE INT64_C(10000)
#define AMOUNT_UNLIMITED (1000000 * AMOUNT_ONE) /* of something that is there or not, and is not used up */

#define MAX_CUSTOM_RESOURCES 32
#define RESOURCE_NAME_SIZE 48

/* Plain data. A zeroed bundle is empty: it fits anywhere and reserves nothing. */
struct bundle {
    int64_t cpu, gpu, memory;
    int custom_count;
    struct resource {
        char name[RESOURCE_NAME_SIZE];
        int64_t amount;
    } custom[MAX_CUSTOM_RESOURCES];
};

bool amount_from(double number, int64_t *out, struct error *err);

int64_t bundle_get(const struct bundle *bundle, const char *name);

/* Sets a custom resource. Refuses the names of the built-in ones. */
bool bundle_set(struct bundle *bundle, const char *name, int64_t amount, struct error *err);

/* Sets custom resources from a JSON object, which may be wrapped in the extra quotes that Ray's options need. */
bool bundle_parse(struct bundle *bundle, const char *json, struct error *err);

bool bundle_is_empty(const struct bundle *bundle);

/* Adds `times` times `other`, which may be negative. False if that makes too many names. */
bool bundle_add(struct bundle *bundle, const struct bundle *other, int64_t times);

/* How many whole `part`s there are in `total`, or INT_MAX for an empty part. */
int bundle_holds(const struct bundle *total, const struct bundle *part);

/* How many `part`s it takes to cover `total`, of the resources that the part has. */
int bundle_takes(const struct bundle *total, const struct bundle *part);

/* Such as "cpu 8, memory 64 GiB, h100 0.5". With `only`, just the resources that it has, even if there are none. */
struct bundle_text {
    char text[240];
};
struct bundle_text bundle_text(const struct bundle *bundle, const struct bundle *only);
