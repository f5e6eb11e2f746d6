/* Counts the requests that fail, and writes a line in the log for each. Any thread may note a failure, whatever locks
 * it holds: that allocates nothing, and a thread of this module does the writing. */
#pragma once

#include "base/error.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/queue.h>

#define FAILURES_REMEMBERED 1024
#define FAILURE_NAME_SIZE 128

struct failure_log;
struct tenant;

enum fault { FAULT_CLIENT, FAULT_SERVER, FAULTS };

/* Limits the lines about one key and one side's faults. So a client's mistakes cannot crowd out the server's. */
struct line_limit {
    const char *key; /* the tenant's name, or NULL for requests without a valid key */
    enum fault fault;
    double ends_at; /* when the present period is over */
    int written;    /* lines in that period */
    uint64_t left_out;
    LIST_ENTRY(line_limit) link; /* while `left_out` is not 0 */
};

/* The failures of one key. It starts zeroed. Anyone may read the counts, and the log's lock guards the rest. */
struct key_failures {
    _Atomic uint64_t counts[FAULTS];
    struct line_limit limits[FAULTS];
    struct {
        uint64_t identity;
        double forget_at;
    } recent[FAILURES_REMEMBERED]; /* a ring */
    uint64_t recent_count;
};

struct failure {
    const char *request; /* its kind, by the name of its route */
    const char *subject; /* what `id` names, such as "run"; a string literal */
    const char *id;      /* may be a client's text, or NULL */
    const struct error *error;
    /* A failure that has the identity of one of the key's recent ones is the same request again, and is ignored. It is
     * 0 for a request that cannot be noted twice, or cannot be recognized. */
    uint64_t identity;
};

struct failure_log *failures_create(struct error *err);

/* Writes the lines that are still due. Call it before the tenants are freed. `log` may be NULL. */
void failures_destroy(struct failure_log *log);

/* `tenant` is NULL for a request without a valid key. */
void failures_note(struct failure_log *log, struct tenant *tenant, const struct failure *failure);

/* Returns how many requests without a valid key have failed. */
uint64_t failures_without_key(const struct failure_log *log);

/* Returns the identity of the request that has this number among those of `id`, such as a seq_id of a run. */
uint64_t failures_identity(const char *id, uint64_t number);
