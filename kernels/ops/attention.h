/* Grouped-query attention, with its per-head RMS norms, rotary position embedding (RoPE), paged KV cache,
 * sliding window, sinks and output gate. */
#pragma once

#include "kernels/batch.h"
#include "kernels/ops/selection.h"

#include <math.h>

struct device;

/* The attention heads that one device computes: `queries` query heads and `keys` key/value heads, of `size` elements
 * each. Every `group` query heads share a key head: query head h uses key head (group_offset + h) / group.
 * `group_offset` is not zero when the device's shard of the query heads starts in the middle of a group. */
struct head_shape {
    int queries, keys, size;
    int group, group_offset;
};

#define KV_PAGE 32 /* positions in a page of the KV cache */

/* A page of the KV cache holds KV_PAGE positions of one sequence. It consists of "planes", of one size. An attention
 * layer has one for each of [keys or values][key head]. A page's address is that of its first plane. Pages that were
 * allocated together are interleaved plane by plane, so that one head's keys are contiguous from one page to the next:
 *
 *     plane 0 of page 0, plane 0 of page 1, ..., plane 1 of page 0, plane 1 of page 1, ...
 *
 * Each device chooses the layout within a plane. Positions past a sequence's end are undefined, and may be NaN. */
struct kv_layout {
    size_t plane_stride; /* bytes from one of a page's planes to the next */
    int first_plane;     /* the first of the operation's planes */
};

/* Returns the bytes in one plane. The head size is padded to a multiple of 16. */
static inline size_t kv_plane_size(enum dtype activations, int head_size)
{
    return KV_PAGE * (size_t)((head_size + 15) & ~15) * dtype_size(activations);
}

/* Returns the first query head that uses `key_head`. The result for key_head + 1 is one past the last. */
static inline HOST_DEVICE int heads_first_query(const struct head_shape *heads, int key_head)
{
    int first = key_head * heads->group - heads->group_offset;
    return first < 0 ? 0 : first > heads->queries ? heads->queries : first;
}

/* The keys and values of consecutive rows of a batch, which may begin in the context of a row chunk. They include
 * either all of the chunk's own rows or none. */
struct key_rows {
    int first_row; /* the batch's row that is row 0 of the tensors */
    struct tensor k, v;
    struct tensor dk, dv; /* fp32, for the backward pass */
    bool accumulates;     /* the backward pass adds to dk and dv; otherwise it sets them, and a GPU needs them whole */
};

/* The arguments of one layer's attention. Unless noted, each tensor is activations with one row for each row of the
 * batch, in which the heads lie side by side. */
struct attention {
    struct head_shape heads;
    const struct batch_description *batch;
    struct kv_layout cache; /* used only in a paged batch */

    struct tensor qkv; /* the projection's output: the queries, then the keys, then the values */
    bool gated;        /* in `qkv`, each query head is followed by an output gate of the same size */

    const float *query_norm, *key_norm; /* [head size]: the weights of the per-head RMS norms, or both NULL */
    float epsilon;

    /* The output of `rope_angles`. Its width R is the rotary dimension: RoPE rotates the pairs (i, i + R / 2) of a
     * head, and leaves the elements from R on unchanged. R is 0 in a layer without RoPE. */
    struct tensor angles;

    float scale; /* multiplies the scores; 0 means 1 / sqrt(head size) */

    /* A row attends to the last `window` positions, its own included, or to all if that is 0. A page that lies wholly
     * before the window of a segment's first row is never touched, so its address may be NULL. */
    int window;

    /* A row attends to all rows of its segment, the later ones too. The batch must be unpaged and whole, and each of
     * its segments a root at position 0. Such an op has no window, selection or sinks, and no backward pass. The size
     * of its workspace comes from `bidirectional_workspace`. */
    bool bidirectional;

    /* If it has bits, a row attends only to those of its visible positions that it selects: at least one. */
    struct selection_mask selection;

    /* [query heads], or NULL. A head's sink is one more score in each of its softmaxes, with a value of zero. It is not
     * scaled, and has no gradient. */
    const float *sinks;

    /* The queries and keys after the norms and RoPE. They may alias their columns of `qkv`, except when there are
     * gates, or when there are both norms and a backward pass. In a paged batch, `k` is only scratch memory. */
    struct tensor q, k;

    /* Only in a row chunk, where `forward` and `backward` read these in place of k and the values in `qkv`. `forward`
     * needs all the rows from the context's first on. `backward` computes the terms of whichever rows it is given. */
    struct key_rows key_rows;

    struct tensor out; /* shaped like q: the output before the gate */
    float *logsumexps; /* [rows][query heads]: the log of each softmax's denominator; NULL without a backward pass */
    void *workspace;
};

static inline float attention_scale(const struct attention *op)
{
    return op->scale != 0 ? op->scale : 1 / sqrtf((float)op->heads.size);
}

/* Returns the first position in the sliding window of the row at `position`. A `window` of 0 has no limit. */
static inline HOST_DEVICE int window_start(int window, int position)
{
    return window > 0 && position >= window ? position - window + 1 : 0;
}

/* Returns the number of elements from one query head to the next in `qkv`, or in its gradient. */
static inline HOST_DEVICE int attention_query_pitch(const struct attention *op)
{
    return op->gated ? 2 * op->heads.size : op->heads.size;
}

/* Returns the keys' columns of `qkv`, or of its gradient. */
static inline struct tensor attention_keys(const struct attention *op, struct tensor qkv)
{
    return tensor_columns(qkv, op->heads.queries * attention_query_pitch(op), op->heads.keys * op->heads.size);
}

/* Returns the values' columns of `qkv`, or of its gradient. */
static inline struct tensor attention_values(const struct attention *op, struct tensor qkv)
{
    struct tensor keys = attention_keys(op, qkv);
    return tensor_columns(keys, keys.width, keys.width);
}

/* Returns the keys and values that an unpaged batch attends to. */
static inline struct key_rows attention_key_rows(const struct attention *op)
{
    struct key_rows own = {0, op->k, attention_values(op, op->qkv)};
    return op->key_rows.k.data ? op->key_rows : own;
}

/* Returns the offset in bytes from a page's address to the plane with one head's keys or values in the op's layer. */
static inline HOST_DEVICE size_t attention_plane_offset(const struct attention *op, bool values, int head)
{
    return (size_t)(op->cache.first_plane + values * op->heads.keys + head) * op->cache.plane_stride;
}

/* Sets a row of the fp32 `angles` to the cosines of position * frequencies, followed by the sines, all multiplied by
 * `scale`. Where there are images, a position has several coordinates, and each frequency uses one of them. */
struct rope_angles {
    const int32_t *positions; /* [rows], or with `axes` [rows][ROPE_AXES] */
    const float *frequencies;
    float scale;
    struct tensor angles;
    const int32_t *axes; /* for each frequency, the index of its coordinate; NULL if a position is one number */
};

#define ROPE_AXES 3

static inline HOST_DEVICE float rope_angle(const struct rope_angles *op, size_t row, size_t frequency)
{
    return (float)op->positions[op->axes ? row * ROPE_AXES + (size_t)op->axes[frequency] : row] *
           op->frequencies[frequency];
}

/* The forward pass calls `prepare`, `forward` and, if there are gates, `gate`. The backward pass calls their
 * counterparts in reverse order, and each fills in its part of `dqkv`. There is no backward pass for a paged batch. */
struct attention_ops {
    void (*rope_angles)(struct device *device, const struct rope_angles *op);

    /* Returns the workspace's size in bytes. It depends only on the batch's counts and bounds, and never decreases when
     * one of them increases. In a row chunk, it stops growing with the context after a few thousand positions. */
    size_t (*workspace)(const struct device *device, const struct head_shape *heads,
                        const struct batch_description *batch, bool backward);

    /* The same for a bidirectional op, whose workspace does not depend on the batch. */
    size_t (*bidirectional_workspace)(const struct device *device, const struct head_shape *heads);

    /* Applies the norms and RoPE to set q and k. In a paged batch, it also stores the keys and values in the pages. */
    void (*prepare)(struct device *device, const struct attention *op);

    /* Computes out = softmax(scale q k') v over each row's visible positions, and sets `logsumexps`. */
    void (*forward)(struct device *device, const struct attention *op);

    /* Computes gated = out * sigmoid(gates). `gated` may alias `out`. */
    void (*gate)(struct device *device, const struct attention *op, struct tensor gated);

    /* Turns `dout` in place from the gradient of `gated` into that of `out`, and sets the gates' columns of `dqkv`. */
    void (*gate_backward)(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv);

    /* Sets the query, key and value columns of `dqkv` to the gradients of q, k and the values. If there are
     * `key_rows`, it leaves the last two in their dk and dv instead. */
    void (*backward)(struct device *device, const struct attention *op, struct tensor dout, struct tensor dqkv);

    /* Backpropagates the query and key columns of `dqkv` through RoPE and the norms, in place. */
    void (*prepare_backward)(struct device *device, const struct attention *op, struct tensor dqkv);
};
