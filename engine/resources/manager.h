/* A resource manager grants requests whole or not at all. Every claim has the same life:
 *
 *     request -> (waiting) -> ready -> acquire -> free
 *                     `---------`----> cancel
 *
 * A claim that is ready has its resources set aside. Waiting ones become ready oldest first as others are freed; one
 * that still does not fit holds up none behind it. A manager has no lock of its own. */
#pragma once

#include "engine/resources/bundle.h"

#include <sys/queue.h>

enum strategy {
    STRATEGY_PACK,          /* on as few hosts as may be */
    STRATEGY_SPREAD,        /* on as many */
    STRATEGY_STRICT_PACK,   /* on one */
    STRATEGY_STRICT_SPREAD, /* no two on one */
    STRATEGY_COUNT,
};
extern const char *const strategy_names[STRATEGY_COUNT];

struct resource_request {
    const struct bundle *bundles;
    int count;
    enum strategy strategy;
};

struct manager;
struct claim;

/* What makes one kind of manager. A grant is `grant_size` zeroed bytes for each bundle, for it to fill in. */
struct manager_ops {
    size_t grant_size;
    /* Whether it would fit if nothing else were granted. If not, it says what is asked and what is there. */
    bool (*could_fit)(struct manager *manager, const struct resource_request *request, void *grant, struct error *err);
    bool (*reserve)(struct manager *manager, const struct resource_request *request, void *grant);
    void (*release)(struct manager *manager, const struct resource_request *request, const void *grant);
};

struct manager {
    const struct manager_ops *ops;
    TAILQ_HEAD(, claim) waiting;
};

void manager_init(struct manager *manager, const struct manager_ops *ops);

/* Copies the request. One that can never fit fails at once. */
struct claim *manager_request(struct manager *manager, const struct resource_request *request, struct error *err);
bool manager_ready(const struct claim *claim);

/* The grant of a ready claim, valid until it is freed. NULL if it is still waiting. */
const void *manager_acquire(struct claim *claim);

/* Ends a claim that has not been acquired. Otherwise it does nothing, and returns false. */
bool manager_cancel(struct claim *claim);

/* Ends a claim in any state. */
void manager_free(struct claim *claim);

/* For a kind whose totals have grown. */
void manager_retry_waiting(struct manager *manager);

/* False if that makes too many names. */
bool resource_request_total(const struct resource_request *request, struct bundle *out);
