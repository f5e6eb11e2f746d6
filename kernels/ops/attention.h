/* Grouped-query attention, with its head norms, rotary positions, KV cache and output gate. */
#pragma once

#include "kernels/batch.h"

struct device;

/* Query head h uses key head (group_offset + h) / group. The offset is for a slice that starts inside a group. */
struct head_shape {
    int queries, keys, size;
    int group, group_offset;
};

#define KV_PAGE 32 /* positions in a page of the cache */

/* A page has a plane for each of [layer][keys or values][key head], and its address is that of its first. The planes of
 * the pages that were allocated together are interleaved, so that one head's keys run on from page to page. The layout
 * within a plane is the device's own. What lies past a sequence's end is undefined, and may be NaN. */
struct kv_layout {
    size_t plane_stride; /* bytes from one of a page's planes to the next */
    int layer;           /* which of the model's attention layers an operation is for */
};

static inline size_t kv_plane_size(enum dtype activations, int head_size)
{
    return KV_PAGE * (size_t)((head_size + 15) & ~15) * dtype_size(activations);
}

/* The first of the query heads that use a key head. They end where the next key head's begin. */
static inline ON_DEVICE int heads_first_query(const struct head_shape *heads, int key_head)
{
    int first = key_head * heads->group - heads->group_offset;
    return first < 0 ? 0 : first > heads->queries ? heads->queries : first;
}

/* One layer's attention. Its tensors are activations with the batch's rows, in which the heads lie side by side. */
struct attention {
    struct head_shape heads;
    const struct batch_description *batch;
    struct kv_layout cache; /* for a paged batch */

    struct tensor qkv; /* as projected: the queries, then the keys, then the values */
    bool gated;        /* each query head is followed by a gate for its output, of the same size */

    const float *query_norm, *key_norm; /* [head size]: the weights of the head norms, or both NULL */
    float epsilon;

    /* From `rope_angles`. With a width of R, RoPE rotates the pairs (i, i + R / 2) of a head, and leaves what follows.
     */
    struct tensor angles;

    /* After the norms and RoPE. They may be the same columns of `qkv`, unless there are gates, or there are norms and a
     * backward pass. In a paged batch, `k` is scratch. */
    struct tensor q, k;

    struct tensor out; /* shaped like q, and not gated */
    float *logsumexps; /* [rows][query heads]: the log of each softmax's denominator; NULL without a backward pass */
    void *workspace;
};

/* Items from one query head to the next in `qkv`, or in its gradient. */
static inline ON_DEVICE int attention_query_pitch(const struct attention *op)
{
    return op->gated ? 2 * op->heads.size : op->heads.size;
}

/* The keys' columns of `qkv`, or of its gradient. */
static inline struct tensor attention_keys(const struct attention *op, struct tensor qkv)
{
    return tensor_columns(qkv, op->heads.queries * attention_query_pitch(op), op->heads.keys * op->heads.size);
}

static inline struct tensor attention_values(const struct attention *op, struct tensor qkv)
{
    struct tensor keys = attention_keys(op, qkv);
    return tensor_columns(keys, keys.width, keys.width);
}

/* Bytes from a page's address to its plane for one head of the op's layer. */
static inline ON_DEVICE size_t attention_plane_offset(const struct attention *op, bool values, int head)
{
    return ((2 * (size_t)op->cache.layer + values) * (size_t)op->heads.keys + (size_t)head) * op->cache.plane_stride;
}

/* The forward pass is `prepare`, `forward` and, with gates, `gate`. The backward pass is their mirror, which fills in
 * `dqkv` part by part. It is for batches without pages. */
struct attention_ops {
    /* Row i of the fp32 `angles` is the cosines of positions[i] * frequencies, and then the sines. */
    void (*rope_angles)(struct device *device, const int32_t *positions, const float *frequencies,
                        struct tensor angles);

    /* In bytes. It reads only the batch's numbers, and never falls when one of them rises. */
    size_t (*workspace)(const struct device *device, const struct head_shape *heads,
                        const struct batch_description *batch, bool backward);

    /* Sets q and k. In a paged batch it adds the keys and the values to the pages. */
    void (*prepare)(struct device *device, const struct attention *op);

    /* Sets `out` and `logsumexps`. */
    void (*forward)(struct device *device, const struct attention *op);

    /* gated = out * sigmoid(gates). It may be `out` itself. */
    void (*gate)(struct device *device, const struct attention *op, struct tensor gated);

    /* Replaces the gradient of `gated` with that of `out`, and sets the gates' columns of `dqkv`. */
    void (*gate_backward)(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv);

    /* Sets the other columns of `dqkv` to the gradients of q, k and the values. */
    void (*backward)(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv);

    /* Takes the gradients of q and k back through RoPE and the norms, in place. */
    void (*prepare_backward)(struct device *device, const struct attention *op, struct tensor dqkv);
};
