/* The device interface. A device (the CPU, or one GPU) is a table of functions that manage its memory and compute on
 * tensors. It knows nothing of models or requests. kernels/ops/ declares the operations, kernels/batch.h describes the
 * batch that they work on, and kernels/cpu/ and kernels/cuda/ implement them.
 *
 * Memory. Tensors, weights and lists are in device memory, which only the device may touch, unless a comment says
 * "host". The structure that describes an operation is in host memory, and is read before the call returns. Operations
 * take effect in the order of the calls, as on a CUDA stream. An operation does not allocate, fail, upload or wait for
 * the device, unless its comment says so. One that needs scratch memory gets a "workspace" from its caller, and has a
 * companion function that returns the workspace's size in bytes.
 *
 * Types. A tensor described as "activations" has the device's activation type: fp32 on the CPU, and bf16 on a GPU. The
 * residual stream, logits, recurrent states, all sums, adapter gradients and the optimizer's state are fp32 on every
 * device.
 *
 * Notation. In formulas, x' is the transpose of x. The name dx means the gradient of the loss with respect to x.
 *
 * Batch invariance. In every forward operation, the bits of an output row depend only on that row's inputs: not on the
 * number of rows, on the thread count, or on where segments and pages begin. A backward operation gives the same bits
 * whenever it gets the same arguments, and an adapter's gradient does not depend on which other adapters share the
 * batch. */
#pragma once

#include "kernels/matrix_source.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/dimuon.h"
#include "kernels/ops/indexer.h"
#include "kernels/ops/latent.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/logits.h"
#include "kernels/ops/ngrams.h"
#include "kernels/ops/recurrence.h"
#include "kernels/ops/rows.h"
#include "kernels/ops/streams.h"
#include "kernels/ops/vision.h"
#include "kernels/random_matrix.h"

/* A sequence of operations that was recorded once and can be launched any number of times, such as a CUDA graph. */
struct graph;

struct graph_ops {
    /* Between `begin` and `end`, operations are recorded (in CUDA's terms, captured) instead of executed, and must not
     * allocate, upload or wait. `end` returns NULL if there is no memory for the graph. */
    void (*begin)(struct device *device);
    struct graph *(*end)(struct device *device);

    void (*launch)(struct device *device, struct graph *graph);
    void (*destroy)(struct device *device, struct graph *graph);
};

struct device {
    const char *name;
    size_t memory;                     /* bytes that were free at creation, or 0 if the device uses host memory */
    enum dtype activations;            /* also the type of the KV cache, and of the LoRA factors that operations read */
    size_t logits_per_chunk;           /* how many logits (rows times vocabulary) to compute at a time */
    int threads;                       /* the CPU's threads, or a GPU's multiprocessors */
    int max_head_size, max_state_size; /* limits on attention's head size, and on the heads of recurrent layers */
    void *state;                       /* private to the implementation */
    void (*destroy)(struct device *device);

    /* Writes a description of everything that determines the bits of the device's results, with "; " between the
     * entries. Once a model is loaded, it includes the kernels that were chosen for the model's shapes. NULL on the
     * CPU. */
    void (*describe)(const struct device *device, char *text, size_t size);

    /* `allocate` returns zeroed device memory, or NULL with an error. A GPU commits all of it at once, even if it is
     * never touched. */
    void *(*allocate)(struct device *device, size_t size, struct error *err);
    void (*release)(struct device *device, void *memory);
    void (*upload)(struct device *device, void *to, const void *host, size_t size);
    void (*download)(struct device *device, void *host, const void *from, size_t size); /* waits for the device */
    void (*copy)(struct device *device, void *to, const void *from, size_t size);
    void (*zero)(struct device *device, void *memory, size_t size);
    void (*wait)(struct device *device); /* returns when all earlier operations have finished */

    /* Mapped memory is used like device memory, but is pinned in the host's memory, so each access crosses the bus. It
     * suits large arrays that are seldom used. Both functions are NULL on a device that uses host memory. */
    void *(*allocate_mapped)(struct device *device, size_t size, struct error *err);
    void (*release_mapped)(struct device *device, void *memory);

    /* Frozen weights are packed once, on the host, into the layout that the device's kernels read. `pack` writes
     * `packed_size` bytes to `host`. A quantized `shape` has the source's own quantization, and keeps its codes and
     * scales. A plain one may come from any source, and has the source's dtype or else that of the activations. */
    const char *weight_layout; /* names the packed layout, for the cache of packed weights; NULL on a GPU */
    size_t (*packed_size)(const struct matrix *shape);
    void (*pack)(const struct matrix *shape, const struct matrix_source *source, void *host);

    /* Fills a packed matrix, which is bf16 or quantized, with random weights. Its memory must be fresh from `allocate`,
     * and so still zero. */
    void (*randomize)(struct device *device, const struct matrix *packed, const struct random_matrix *random);

    struct linear_ops linear;
    struct attention_ops attention;
    struct indexer_ops indexer;
    struct latent_ops latent;
    struct recurrence_ops recurrence;
    struct row_ops rows;
    struct stream_ops streams;
    struct ngram_ops ngrams;
    struct vision_ops vision;
    struct logit_ops logits;
    struct dimuon_ops dimuon;
    struct graph_ops graphs; /* all NULL on a device that does not benefit from graphs */
};

static inline bool device_is_gpu(const struct device *device)
{
    return device->memory > 0;
}
