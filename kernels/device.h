/* A device: one table of operations on tensors. It knows nothing of models or requests.
 *
 * Memory. A pointer to floats or to a matrix's data is device memory, which only the device may touch, unless its
 * comment says "host". Descriptions (structures, index lists) are host memory and are read before the call returns.
 * Tensors are row-major fp32. Operations take effect in the order of the calls; none allocates and none fails.
 *
 * Batch invariance. In every forward operation, the bits of an output row depend on that row's inputs alone: not on
 * the number of rows, the thread count, or where segments and pages are cut. Backward operations give the same bits
 * whenever they are given the same arguments. */
#pragma once

#include "base/error.h"
#include "kernels/dtype.h"

/* A frozen weight, [outputs][inputs] in whatever layout `pack` gave it. */
struct matrix {
    const void *data;
    enum dtype dtype;
    int outputs, inputs;
};

/* One LoRA factor: [rank][width] with `stride` floats from one row to the next, and its gradient in the same layout. */
struct factor {
    const float *values;
    float *gradient;
    size_t stride;
};

/* Consecutive rows that share an adapter. */
struct lora_span {
    int first_row, rows, rank;
    float scale;
    struct factor a, b; /* their widths are the matrix's inputs and outputs */
};

/* y = x W' + bias + low b, where low = scale x a' for the rows that a span covers. */
struct linear {
    const struct matrix *weight;
    const float *bias; /* [outputs], or NULL */
    const struct lora_span *spans;
    int span_count, rows;
    const float *x; /* [rows][inputs] */
    float *low;     /* [rows][low_stride]: written by the forward pass, read by the backward pass */
    int low_stride;
};

/* y = weight * x / rms(x), row by row. */
struct norm {
    const float *x; /* [rows][width] */
    const float *weight;
    size_t rows;
    int width;
    float epsilon;
};

#define KV_PAGE 32 /* positions in a page of the cache */

struct kv_cache {
    float *data; /* `pages` times kv_page_size() bytes */
    int layers, heads, head_size, pages;
};

/* A run of tokens that attends to the positions before it and, causally, to itself. The earlier positions come from
 * the cache if there are pages, and otherwise from the parent, which may go on past the point where this one starts. */
struct segment {
    int first_row, rows;
    int position;     /* of its first token */
    int parent;       /* an earlier segment of the batch, or -1 */
    const int *pages; /* one for every KV_PAGE positions up to its end, or NULL */
};

/* Query head h uses key head (group_offset + h) / group. The offset is for a slice that starts inside a group. */
struct head_shape {
    int queries, keys, size;
    int group, group_offset;
};

struct attention {
    struct head_shape heads;
    const struct segment *segments;
    int segment_count, rows;
    const struct kv_cache *cache; /* needed by segments with pages, whose keys and values are added to it */
    int layer;
    const float *q, *k, *v; /* [rows][heads][size] */
    float *out;             /* like q */
    float *log_sums;        /* [rows][query heads]: written by the forward pass, read by the backward pass */
    void *workspace;        /* attention_workspace() bytes */
};

/* A cell of a [rows][width] tensor. */
struct cell {
    int row, column;
};

struct logits {
    float *values; /* [rows][width] */
    int rows, width;
    const struct cell *cells; /* the ones of interest */
    int cell_count;
};

/* Of a row x: its maximum, and the sum of exp(x - maximum). */
struct softmax_sum {
    float maximum, sum;
};

/* A row's gradient is scale * exp(x - log_sum), before its cells' own are added. */
struct softmax_slope {
    float log_sum, scale;
};

/* How to draw from a row of logits: temperature first, then top-k, then top-p. Ties at a cut are all kept. */
struct draw {
    float temperature; /* 0 takes the first maximum */
    int top_k;         /* 0 for no limit */
    float top_p;
    double uniform; /* in [0, 1) */
};

/* One AdamW step in which the gradient counts as multiplied by `gradient_scale`. It leaves the gradient zero. */
struct adamw {
    float *weights, *gradient, *first_moment, *second_moment;
    size_t count;
    float gradient_scale, beta1, beta2, one_minus_beta1, one_minus_beta2, epsilon;
    float decay;           /* 1 - learning rate * weight decay */
    float step_size;       /* learning rate / (1 - beta1^t) */
    float root_correction; /* sqrt(1 - beta2^t) */
};

struct device {
    const char *name;
    void *state;
    void (*destroy)(struct device *device);

    /* Zeroed memory. Pages that are never touched should cost nothing. */
    void *(*allocate)(struct device *device, size_t size, struct error *err);
    void (*release)(struct device *device, void *memory);
    void (*upload)(struct device *device, void *to, const void *host, size_t size);
    void (*download)(struct device *device, void *host, const void *from, size_t size);
    void (*copy)(struct device *device, void *to, const void *from, size_t size);
    void (*zero)(struct device *device, void *memory, size_t size);

    /* Weights are packed once on the host, from rows that are `stride` items apart, and then shared with the device.
     * `share` returns the device's read-only view of host memory that outlives it. */
    const char *packing; /* names the layout, for caches */
    size_t (*packed_size)(const struct matrix *shape);
    void (*pack)(const struct matrix *source, size_t stride, void *host);
    const void *(*share)(struct device *device, const void *host, size_t size, struct error *err);

    /* out[i] = row tokens[i] - first of the matrix, or zeros if it has no such row. */
    void (*embed)(struct device *device, const struct matrix *table, const int32_t *tokens, int rows, int first,
                  float *out);
    void (*linear)(struct device *device, const struct linear *op, float *y);

    /* Adds to the spans' gradients, and sets or adds to dx unless it is NULL. `dlow` is scratch, shaped like `low`. */
    void (*linear_backward)(struct device *device, const struct linear *op, const float *dy, float *dlow, float *dx,
                            bool accumulate);

    void (*norm)(struct device *device, const struct norm *op, float *y);
    void (*norm_backward)(struct device *device, const struct norm *op, const float *dy, float *dx); /* may alias */

    /* angles[i] is the cosines of positions[i] * frequencies (host, size / 2 of them), then the sines. */
    void (*rope_angles)(struct device *device, const int32_t *positions, int rows, const float *frequencies, int size,
                        float *angles);

    /* Turns the pairs (i, i + size / 2) of every head in place. The backward pass turns them the other way. */
    void (*rope)(struct device *device, float *x, int rows, int heads, int size, const float *angles, bool backward);

    size_t (*kv_page_size)(const struct kv_cache *cache);
    void (*kv_copy_page)(struct device *device, const struct kv_cache *cache, int to, int from);

    /* `context` is the largest position + 1 of any segment. */
    size_t (*attention_workspace)(struct device *device, const struct head_shape *heads, int rows, int context,
                                  bool backward);
    void (*attention)(struct device *device, const struct attention *op);

    /* For segments without pages. */
    void (*attention_backward)(struct device *device, const struct attention *op, const float *dout, float *dq,
                               float *dk, float *dv);

    /* out = silu(gate) * up. The backward pass replaces gate and up with their gradients. */
    void (*swiglu)(struct device *device, const float *gate, const float *up, size_t count, float *out);
    void (*swiglu_backward)(struct device *device, float *gate, float *up, const float *dout, size_t count);

    void (*add)(struct device *device, const float *a, const float *b, size_t count, float *out); /* may alias */

    /* Gather sets to[i] = from[index[i]]; scatter sets to[index[i]] = from[i], for distinct indexes. */
    void (*gather)(struct device *device, const float *from, const int *index, int rows, int width, float *to);
    void (*scatter)(struct device *device, const float *from, const int *index, int rows, int width, float *to);

    /* Gives the host each row's sum and each cell's value. A cell whose column is out of range gives 0. */
    void (*softmax)(struct device *device, const struct logits *logits, struct softmax_sum *sums, float *values);

    /* Replaces the logits with their gradient. Slopes (per row) and gradients (per cell) are host memory. */
    void (*softmax_backward)(struct device *device, const struct logits *logits, const struct softmax_slope *slopes,
                             const float *gradients);

    /* Gives the host one column per row, always in range. `scratch` is as large as the logits. */
    void (*draw)(struct device *device, const struct logits *logits, const struct draw *draws, float *scratch,
                 int32_t *columns);

    /* Gives the host each row's `count` highest columns, highest first, and of equal ones the first. */
    void (*rank)(struct device *device, const struct logits *logits, int count, int32_t *columns);

    double (*sum_of_squares)(struct device *device, const float *x, size_t count);
    void (*adamw)(struct device *device, const struct adamw *op);
};
