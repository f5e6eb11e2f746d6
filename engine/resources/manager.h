/* A resource manager grants a request whole or not at all. A claim tracks one request through these states:
 *
 *     request -> (waiting) -> ready -> acquire -> free
 *                     `---------`----> cancel
 *
 * A claim that is ready has its resources reserved. Waiting claims become ready, oldest first, as other claims are
 * freed. A claim that does not fit blocks those behind it only in a manager that is `first_in_first_out`. A manager has
 * no lock, so callers must serialize their calls. */
#pragma once

#include "engine/resources/bundle.h"

#include <sys/queue.h>

/* How the bundles of a request are distributed over hosts. */
enum strategy {
    STRATEGY_PACK,          /* on as few hosts as possible */
    STRATEGY_SPREAD,        /* on as many hosts as possible */
    STRATEGY_STRICT_PACK,   /* all on one host */
    STRATEGY_STRICT_SPREAD, /* no two on the same host */
    STRATEGY_COUNT,
};
extern const char *const strategy_names[STRATEGY_COUNT];

struct resource_request {
    const struct bundle *bundles;
    int count;
    enum strategy strategy;
    int together; /* if above 1, each run of so many bundles stays on one host for as long as a host has room */
};

struct manager;
struct claim;

/* The functions that implement one kind of manager. A grant describes what a request was given: it is `grant_size`
 * bytes for each bundle, which start zeroed and which `reserve` fills in. */
struct manager_ops {
    size_t grant_size;
    /* Returns whether the request would fit if nothing else were granted. If not, `err` says what was asked for and
     * what exists. */
    bool (*could_fit)(struct manager *manager, const struct resource_request *request, void *grant, struct error *err);
    /* Reserves the whole request and returns true, or reserves nothing and returns false. */
    bool (*reserve)(struct manager *manager, const struct resource_request *request, void *grant);
    void (*release)(struct manager *manager, const struct resource_request *request, const void *grant);
};

struct manager {
    const struct manager_ops *ops;
    TAILQ_HEAD(, claim) waiting;
    bool first_in_first_out; /* no claim overtakes a waiting one, so small claims cannot starve a large one */
};

void manager_init(struct manager *manager, const struct manager_ops *ops);

/* Returns a new claim, which is ready or waiting, for a copy of the request. Returns NULL if the request can never
 * fit, or if memory runs out. */
struct claim *manager_request(struct manager *manager, const struct resource_request *request, struct error *err);
bool manager_claim_is_ready(const struct claim *claim);

/* Marks a ready claim as acquired and returns its grant, which is valid until the claim is freed. Returns NULL if
 * the claim is still waiting. */
const void *manager_acquire(struct claim *claim);

/* Frees a claim that has not been acquired. For an acquired claim, does nothing and returns false. */
bool manager_cancel(struct claim *claim);

/* Frees a claim in any state, and releases its resources to the waiting claims. The claim may be NULL. */
void manager_free_claim(struct claim *claim);

/* Grants the waiting claims that now fit. An implementation calls this when its capacity has grown. */
void manager_retry_waiting(struct manager *manager);

/* Sums the bundles of a request. Returns false if the sum has more than MAX_CUSTOM_RESOURCES names. */
bool resource_request_total(const struct resource_request *request, struct bundle *out);
