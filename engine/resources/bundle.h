/* A bundle is a set of resource amounts, as in Ray: what one rank needs, what a host has, or what a run asks for. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

/* Amounts are in fixed point, so that releasing what was taken restores a total exactly. Memory is in bytes. */
#define AMOUNT_ONE INT64_C(10000)
#define AMOUNT_UNLIMITED (1000000 * AMOUNT_ONE) /* for a feature, which is present or not and is never used up */

#define MAX_CUSTOM_RESOURCES 32
#define RESOURCE_NAME_SIZE 48

/* A bundle holds no pointers, so it may be copied or sent to another rank. A zeroed bundle is empty: it fits
 * anywhere and reserves nothing. */
struct bundle {
    int64_t cpu, gpu, memory;
    int custom_count;
    struct resource {
        char name[RESOURCE_NAME_SIZE];
        int64_t amount;
    } custom[MAX_CUSTOM_RESOURCES];
};

/* Converts a number to fixed point. Fails unless the number is 0, or from 0.0001 to 1e9. */
bool bundle_amount_from_number(double number, int64_t *out, struct error *err);

/* Returns the amount of a custom resource, or 0 if the bundle lacks it. */
int64_t bundle_get(const struct bundle *bundle, const char *name);

/* Sets the amount of a custom resource. Fails if the name is cpu, gpu or memory, or if the bundle cannot hold it. */
bool bundle_set(struct bundle *bundle, const char *name, int64_t amount, struct error *err);

/* Sets custom resources from a JSON object, which may be wrapped in the extra quotes that Ray's options need. */
bool bundle_parse(struct bundle *bundle, const char *json, struct error *err);

bool bundle_is_empty(const struct bundle *bundle);

/* Adds `times` * `other` to the bundle; `times` may be negative. Returns false, with the sum incomplete, if the
 * bundle would have more than MAX_CUSTOM_RESOURCES names. */
bool bundle_add(struct bundle *bundle, const struct bundle *other, int64_t times);

/* Returns how many whole copies of `part` fit in `total`, or INT_MAX if `part` is empty. */
int bundle_fit_count(const struct bundle *total, const struct bundle *part);

/* Returns how many copies of `part` are needed to cover `total`. Resources that `part` lacks are ignored. */
int bundle_cover_count(const struct bundle *total, const struct bundle *part);

/* Formats a bundle, such as "cpu 8, memory 64 GiB, h100 0.5". If `only` is not NULL, the text lists exactly the
 * resources that `only` has, even those of which `bundle` has none. */
struct bundle_text {
    char text[240];
};
struct bundle_text bundle_text(const struct bundle *bundle, const struct bundle *only);
