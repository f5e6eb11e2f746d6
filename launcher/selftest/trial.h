/* One check on one device. A check is written once, and run on the device and on the reference with the same numbers.
 *
 * With small shapes, what it keeps is compared. With large ones, what it repeats is timed. What it says must have the
 * same bits is checked in both. This is a tool: when memory runs out, it ends the process. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "collectives/tensors.h"

enum precision {
    EXACT,
    FP32,
    ACTIVATIONS, /* that of the device's activations, for results that are stored so or are products of such */
};

struct trial {
    struct device *device;
    struct communicator *ranks; /* NULL for the reference, which must work out what all of them would get */
    int rank_count;
    int large; /* the side of a large shape, or 0 for the small ones */

    uint64_t draws;
    struct buffer allocations, results;
    struct arena arena;
    bool bits_differ;
    int repeats;
    double started, seconds, work;
};

struct check {
    const char *name, *unit;
    void (*run)(struct trial *trial);
};

/* Each ends with an empty one. */
extern const struct check linear_checks[], attention_checks[], recurrence_checks[], row_checks[], logit_checks[],
    transfer_checks[];

void trial_end(struct trial *trial);

/* The largest difference from the reference's results, as a share of what is allowed. */
double trial_error(const struct trial *trial, const struct trial *reference);

/* For the checks. Memory lasts until the trial ends. */

void *trial_host(struct trial *trial, size_t count, size_t size);
float *trial_zeros(struct trial *trial, size_t count);
float *trial_copy(struct trial *trial, const float *host, size_t count);

/* A copy in device memory of a list of the host's. */
void *trial_list(struct trial *trial, const void *host, size_t count, size_t size);

/* Workspace for an operation. It holds NaNs. */
void *trial_workspace(struct trial *trial, size_t size);

/* The description of a batch of these segments, whose `pages` are lists on the host. It fills in their `descendants`,
 * and adds `padding` rows and as many empty segments. */
struct batch_description *trial_batch(struct trial *trial, const struct segment *segments, int count, int padding);

/* In [-1, 1), and exact in bf16. */
float trial_number(struct trial *trial);
float *trial_random(struct trial *trial, size_t count);

/* Of such numbers, with NaNs between the rows. */
struct tensor trial_tensor(struct trial *trial, enum dtype dtype, int rows, int width);
struct tensor trial_activations(struct trial *trial, int rows, int width);

/* Packed matrices that lie end to end, each of them `experts` times over. Their types and shapes are given. */
void trial_matrices(struct trial *trial, struct matrix *matrices, int count, int experts);

void trial_keep(struct trial *trial, struct tensor values, enum precision precision);
void trial_keep_integers(struct trial *trial, const int32_t *host, size_t count);
void trial_same_bits(struct trial *trial, struct tensor a, struct tensor b);

/* As a loop's condition: true once with small shapes. `work` is in the check's unit, before any prefix. */
bool trial_repeats(struct trial *trial, double work);
