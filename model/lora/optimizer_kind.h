/* The table of optimizers. Each is a rule that turns an adapter's gradient into a change of its weights, and a run
 * keeps the one that it was created with.
 *
 * To add one, define its `struct optimizer_kind` in a file of its own, and add it to `enum optimizer_id` and to the
 * table in optimizer_kind.c. The API, the journal, adapter files and the memory plan all follow from that row. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct adapter;
struct adapter_target;
struct lora_config;
struct model_config;

#define OPTIMIZER_MAX_SETTINGS 6

/* No step may leave a weight at this magnitude or beyond, where its square is not finite in fp32. */
#define OVERFLOW_LIMIT 1e19F

/* These numbers are stored in the database, the journal and adapter files. */
enum optimizer_id {
    OPTIMIZER_ADAMW = 0,
    OPTIMIZER_DIMUON = 1,
    OPTIMIZER_COUNT,
};

/* One number that a client gives with each step. */
struct optimizer_setting {
    const char *name;      /* as in the API */
    double default_value;  /* NAN if the client must give one */
    double minimum, limit; /* a value is at least the first, and below the second */
    const char *range;     /* says so in words, after "must be" */
};

struct optimizer_settings {
    enum optimizer_id optimizer;
    double values[OPTIMIZER_MAX_SETTINGS]; /* in the order of its row's `settings` */
};

struct optimizer_step {
    struct optimizer_settings settings;
    int64_t number; /* counts from 1 */
    bool unchecked; /* take the step even if it overflows, as format 1 did; only AdamW's steps can be */
};

/* If several of these occur, the last is reported. */
enum overflow { OVERFLOW_NONE, OVERFLOW_IN_WEIGHTS, OVERFLOW_IN_STATE };

struct optimizer_kind {
    const char *name;       /* the `type` by which the SDK asks for it */
    int version;            /* the `version` that goes with that type, or 0 if it has none */
    const char *state_name; /* for errors: "would overflow ..." */
    const char *step_sizes; /* for errors: the settings to check when the weights would overflow */

    /* The list ends at the first without a name. The journal stores the values in this order, so it is fixed. */
    struct optimizer_setting settings[OPTIMIZER_MAX_SETTINGS];

    /* How many floats it keeps for each parameter between steps. They start at zero: see adapter_state. */
    int state_arrays;

    /* Returns the bytes of device memory that a step needs as scratch, on the rank of the target that needs the most.
     * They are part of each run's adapter, so that a step never lacks memory. NULL if it needs none. */
    size_t (*workspace_size)(const struct model_config *model, const struct lora_config *config,
                             const struct adapter_target *target);

    /* Changes the weights and the state, and leaves the gradient zero. If that would overflow, it changes neither, and
     * may leave anything in the gradient. Every rank must return the same.
     *
     * It is collective over the replica, so it is also called on a rank that holds no parameter. Each holder of a
     * parameter has the summed gradient, and all must compute the same bits from it. `norm` is that of the whole
     * adapter's gradient, and is finite. The caller updates the compute weights. */
    enum overflow (*step)(struct adapter *adapter, const struct optimizer_step *step, double norm);
};

const struct optimizer_kind *optimizer_kind_of(enum optimizer_id optimizer);

/* Finds an optimizer by its name in the API. The error lists those that there are. */
bool optimizer_find(const char *name, enum optimizer_id *out, struct error *err);

int optimizer_setting_count(enum optimizer_id optimizer);
struct optimizer_settings optimizer_default_settings(enum optimizer_id optimizer);

/* Checks that each setting is in range. An error names the setting as the API does. */
bool optimizer_check_settings(const struct optimizer_settings *settings, struct error *err);

/* Returns the factor that clips a gradient of this norm as PyTorch does, or 1 if `clip_norm` is not positive. */
float optimizer_clip_scale(double clip_norm, double norm);
