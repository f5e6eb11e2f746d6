/* A device: tables of operations on tensors. It knows nothing of models or requests.
 *
 * Memory. Tensors, weights and lists are in device memory, which only the device may touch, unless a comment says
 * "host". The structure that describes an operation is the host's, and is read before the call returns. Operations take
 * effect in the order of the calls. None allocates, fails, uploads or waits, unless its comment says so.
 *
 * Types. "Activations" are tensors of the device's own type. The residual stream, logits, recurrent states, every sum,
 * the gradients of adapters and the optimizer's state are fp32 on every device.
 *
 * Batch invariance. In every forward operation, the bits of an output row depend on that row's inputs alone: not on
 * the number of rows, the thread count, or where segments and pages are cut. Backward operations give the same bits
 * whenever they are given the same arguments, and an adapter gets the same gradient whichever others share its batch.
 */
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/logits.h"
#include "kernels/ops/recurrence.h"
#include "kernels/ops/rows.h"
#include "kernels/random_matrix.h"

/* Operations that were recorded once, to be launched together any number of times. */
struct graph;

struct graph_ops {
    /* Between these two, operations are recorded and not carried out. None of them may allocate, upload or wait. If
     * there is no memory for the graph, `end` returns NULL. */
    void (*begin)(struct device *device);
    struct graph *(*end)(struct device *device);

    void (*launch)(struct device *device, struct graph *graph);
    void (*destroy)(struct device *device, struct graph *graph);
};

struct device {
    const char *name;
    size_t memory;                   /* bytes that were free when it was made, or 0 if its memory is the host's */
    enum dtype activations;          /* also the type of the KV cache, and of the LoRA factors that operations read */
    size_t chunk_logits;             /* how many logits (rows times vocabulary) to compute at a time */
    int threads;                     /* of a CPU, or a GPU's multiprocessors */
    int largest_head, largest_state; /* of attention, and of either side of a delta rule's state */
    void *state;
    void (*destroy)(struct device *device);

    /* Writes all that decides the bits of its results, as items with "; " between them. Once a model is loaded, that
     * includes what was chosen for its shapes. NULL on a CPU. */
    void (*describe)(const struct device *device, char *text, size_t size);

    /* Zeroed memory. On a GPU all of it counts at once, touched or not. */
    void *(*allocate)(struct device *device, size_t size, struct error *err);
    void (*release)(struct device *device, void *memory);
    void (*upload)(struct device *device, void *to, const void *host, size_t size);
    void (*download)(struct device *device, void *host, const void *from, size_t size); /* it waits */
    void (*copy)(struct device *device, void *to, const void *from, size_t size);
    void (*zero)(struct device *device, void *memory, size_t size);
    void (*wait)(struct device *device); /* until all that it has been given is done */

    /* Weights are packed once on the host, from rows that are `stride` items apart, and then shared with the device.
     * `map_weights` returns the device's read-only view of host memory that outlives it. */
    const char *weight_layout; /* names the layout, for caches */
    size_t (*packed_size)(const struct matrix *shape);
    void (*pack)(const struct matrix *source, size_t stride, void *host);
    const void *(*map_weights)(struct device *device, const void *host, size_t size, struct error *err);
    void (*unmap_weights)(struct device *device, const void *view);

    /* Fills a packed bf16 matrix, which lies in fresh memory from `allocate`, with random weights. */
    void (*randomize)(struct device *device, const struct matrix *packed, const struct random_matrix *random);

    struct linear_ops linear;
    struct attention_ops attention;
    struct recurrence_ops recurrence;
    struct row_ops rows;
    struct logit_ops logits;
    struct graph_ops graphs; /* all NULL on a device that gains nothing by them */
};
