/* A device: one table of operations on tensors. It knows nothing of models or requests.
 *
 * Memory. A pointer to floats or to a matrix's data is device memory, which only the device may touch, unless its
 * comment says "host". Descriptions (structures, index lists) are host memory and are read before the call returns.
 * Tensors are row-major fp32. Operations take effect in the order of the calls; none allocates and none fails. Only
 * those that give the host something wait for the device.
 *
 * Batch invariance. In every forward operation, the bits of an output row depend on that row's inputs alone: not on
 * the number of rows, the thread count, or where segments and pages are cut. Backward operations give the same bits
 * whenever they are given the same arguments. */
#pragma once

#include "base/error.h"
#include "kernels/dtype.h"
#include "kernels/slope.h"

/* A frozen weight, [outputs][inputs] in whatever layout `pack` gave it. */
struct matrix {
    const void *data;
    enum dtype dtype;
    int outputs, inputs;
    size_t expert_stride; /* bytes to the next expert's, if it is the first of several */
};

/* One LoRA factor: [rank][width] with `stride` floats from one row to the next, and its gradient in the same layout. */
struct factor {
    const float *values;
    float *gradient;
    size_t stride;
    size_t expert_stride; /* floats to the next expert's, or 0 if all share this one */
};

/* Consecutive rows that share an adapter. */
struct lora_span {
    int first_row, rows, rank;
    float scale;
    struct factor a, b; /* their widths are the matrix's inputs and outputs */
};

/* Which rows go to which experts. A pair of a row and an expert that is held here has a place, in order of experts and
 * then of rows. Tensors that are grouped by expert have a row for each place, and those past the last mean nothing. */
struct routing {
    int rows, experts;
    int chosen;       /* experts for each row: those with the highest scores, and of equal ones the first */
    int first, count; /* the experts that are held here */
    bool normalizes;  /* the softmax is over the chosen alone */

    /* All in device memory. Given the router's logits in `scores`, `route` fills in the rest. */
    float *scores;       /* [rows][experts]: become the softmax, and in the backward pass the logits' gradient */
    int *picks, *places; /* [rows][chosen]: the experts, best first, and their places or -1 */
    int *starts;         /* [count][rows + 1]: each expert's first place for this row or a later one */
    float *weights;      /* [places] */
};

static inline int routing_places(const struct routing *routing)
{
    return routing->rows * (routing->chosen < routing->count ? routing->chosen : routing->count);
}

/* y = x W' + bias + low b, where low = scale x a' for the rows that a span covers. */
struct linear {
    const struct matrix *weight;
    const float *bias; /* [outputs], or NULL */
    const struct lora_span *spans;
    int span_count, rows;
    const float *x; /* [rows][inputs] */
    float *low;     /* [rows][low_stride]: written by the forward pass, read by the backward pass */
    int low_stride;
    const struct routing *routing; /* if not NULL, there is a weight for each expert, and x, low and y are grouped */
};

/* y = weight * x / rms(x), row by row. */
struct norm {
    const float *x;      /* [rows][width] */
    const float *weight; /* NULL for ones */
    size_t rows;
    int width;
    float epsilon;
};

/* y = x * gate, or x * sigmoid(gate), with one gate for each row. */
struct gate {
    const float *x;     /* [rows][width] */
    const float *gates; /* [rows] */
    size_t rows;
    int width;
    bool sigmoid;
};

/* The pairs (i, i + turned / 2) of every head are turned, and what follows them is left. */
struct rope {
    float *x; /* [rows][heads][size] */
    int rows, heads, size, turned;
    const float *angles; /* [rows][turned] */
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
    int state;        /* with pages: the slot that holds its recurrent state */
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

/* Consecutive rows through which a recurrence runs, from the state in one slot to that in another or the same. */
struct stretch {
    int first_row, rows;
    int from, to; /* -1 to start from zeros, or to keep nothing */
};

/* Stretches of one tree are run in order, and different trees have no slot in common. A backward pass overwrites the
 * slots, which must then lie end to end. */
struct recurrence {
    const struct stretch *stretches;
    const int *trees; /* [tree_count + 1]: where each one's stretches begin */
    int tree_count, rows;
    float *slots;
    int slot_count;
    size_t slot_stride; /* floats */
};

#define CONVOLUTION_TAPS 4

/* y = silu(sums), where each channel's sum is over its last few rows. A slot is [CONVOLUTION_TAPS - 1][channels]. */
struct convolution {
    struct recurrence recurrence;
    int channels;
    const float *weights; /* [channels][CONVOLUTION_TAPS], the last for the row itself */
    float *sums;          /* [rows][channels]: written by the forward pass, read by the backward pass */
};

/* The gated delta rule. A head's state S is [key size][value size], and with each row
 *
 *     decay = exp(-exp(rate) softplus(a + bias))     strength = sigmoid(b)
 *     surprise = v - decay S'k     S = decay S + strength k surprise'     out = S'q
 *
 * where q and k come with an rms of 1, and count as divided by the key size and by its root. */
struct delta_rule {
    struct recurrence recurrence;
    struct head_shape heads; /* its "queries" are the value heads, which share both q and k in groups */
    int value_size;
    const float *rates, *biases; /* [heads] */
    const float *q, *k;          /* [rows][key heads][key size] */
    const float *v;              /* [rows][heads][value size] */
    const float *a, *b;          /* [rows][heads] */
    float *out;                  /* like v */
    float *surprises;            /* like v; this and the next two are for the backward pass */
    float *decays, *strengths;   /* like a */
};

struct delta_gradients {
    const float *out;
    float *q, *k, *v, *a, *b;
    float *head_q, *head_k; /* scratch, [rows][heads][key size] */
};

/* Of all the heads. Both sizes are padded, and the layout is the device's own. */
static inline size_t delta_state_floats(const struct head_shape *heads, int value_size)
{
    return (size_t)heads->queries * (size_t)((heads->size + 15) & ~15) * (size_t)((value_size + 15) & ~15);
}

/* A cell of a [rows][width] tensor. */
struct cell {
    int row, column;
};

/* Rows of logits, or one of several parts into which their columns are cut. */
struct logits {
    float *values; /* [rows][width] */
    int rows, width;
    const struct cell
        *cells; /* the ones of interest, in order of rows; those of other parts have columns out of range */
    int cell_count;
    int part, parts;

    /* What the parts have to add up: [parts][rows] pairs of a maximum and the sum of exp(x - maximum), and then the
     * cells' logits. Each part has zeros where another has its own. */
    float *totals;
    float *log_sums; /* [rows] */
    float *logprobs; /* [cells] */
};

static inline size_t logits_total_count(const struct logits *logits)
{
    return 2 * (size_t)logits->parts * (size_t)logits->rows + (size_t)logits->cell_count;
}

/* Of that row or a later one. */
static inline ON_DEVICE int logits_first_cell(const struct logits *logits, int row)
{
    int first = 0;
    for (int end = logits->cell_count; first < end;) {
        int middle = first + (end - first) / 2;
        if (logits->cells[middle].row < row)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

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

/* Bounds on the operations of a pass, for a device that needs memory of its own for them. */
struct demand {
    size_t entries;            /* in all the lists of any one description: rows, cells, segments and their pages */
    size_t lows;               /* floats of any linear's `low` */
    int width;                 /* the inputs and the outputs of any matrix together */
    int head_size, state_size; /* the largest of attention, and of either side of a delta rule's state */
};

struct device {
    const char *name;
    size_t memory;       /* bytes that were free when it was made, or 0 if its memory is the host's */
    enum dtype operands; /* what the factors of a product are rounded to; its sums are fp32 */
    size_t chunk_logits; /* how many it is best given at a time */
    void *state;
    void (*destroy)(struct device *device);

    /* Zeroed memory. Pages that are never touched should cost nothing. */
    void *(*allocate)(struct device *device, size_t size, struct error *err);
    void (*release)(struct device *device, void *memory);
    void (*upload)(struct device *device, void *to, const void *host, size_t size);
    void (*download)(struct device *device, void *host, const void *from, size_t size);
    void (*copy)(struct device *device, void *to, const void *from, size_t size);
    void (*zero)(struct device *device, void *memory, size_t size);
    void (*wait)(struct device *device); /* until all that it has been given is done */
    bool (*reserve)(struct device *device, const struct demand *demand, struct error *err);

    /* Weights are packed once on the host, from rows that are `stride` items apart, and then shared with the device.
     * `share` returns the device's read-only view of host memory that outlives it. */
    const char *packing; /* names the layout, for caches */
    size_t (*packed_size)(const struct matrix *shape);
    void (*pack)(const struct matrix *source, size_t stride, void *host);
    const void *(*share)(struct device *device, const void *host, size_t size, struct error *err);
    void (*unshare)(struct device *device, const void *view);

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

    /* In place. The backward pass turns them the other way. */
    void (*rope)(struct device *device, const struct rope *op, bool backward);

    size_t (*kv_page_size)(const struct kv_cache *cache);
    void (*kv_copy_page)(struct device *device, const struct kv_cache *cache, int to, int from);

    /* `context` is the largest position + 1 of any segment. */
    size_t (*attention_workspace)(struct device *device, const struct head_shape *heads, int rows, int context,
                                  bool backward);
    void (*attention)(struct device *device, const struct attention *op);

    /* For segments without pages. */
    void (*attention_backward)(struct device *device, const struct attention *op, const float *dout, float *dq,
                               float *dk, float *dv);

    void (*convolve)(struct device *device, const struct convolution *op, const float *x, float *y);
    void (*convolve_backward)(struct device *device, const struct convolution *op, const float *dy, float *dx);
    void (*delta_rule)(struct device *device, const struct delta_rule *op);
    void (*delta_rule_backward)(struct device *device, const struct delta_rule *op, const struct delta_gradients *d);

    void (*route)(struct device *device, const struct routing *routing);
    void (*route_backward)(struct device *device, const struct routing *routing, const float *dweights);

    /* Dispatch copies each row to its places. Combine adds its places to it, best first. */
    void (*dispatch)(struct device *device, const struct routing *routing, const float *x, int width, float *grouped);
    void (*combine)(struct device *device, const struct routing *routing, const float *grouped, int width, float *x);

    /* y may be x. The backward pass replaces dy with the gradient of x. */
    void (*gate)(struct device *device, const struct gate *op, float *y);
    void (*gate_backward)(struct device *device, const struct gate *op, float *dy, float *dgates);

    /* out = silu(gate) * up. The backward pass replaces gate and up with their gradients. */
    void (*swiglu)(struct device *device, const float *gate, const float *up, size_t count, float *out);
    void (*swiglu_backward)(struct device *device, float *gate, float *up, const float *dout, size_t count);

    void (*add)(struct device *device, const float *a, const float *b, size_t count, float *out); /* may alias */

    /* Gather sets to[i] = from[index[i]]; scatter sets to[index[i]] = from[i], for distinct indexes. */
    void (*gather)(struct device *device, const float *from, const int *index, int rows, int width, float *to);
    void (*scatter)(struct device *device, const float *from, const int *index, int rows, int width, float *to);

    /* Strides are in floats. */
    void (*copy_rows)(struct device *device, float *to, size_t to_stride, const float *from, size_t from_stride,
                      size_t rows, int width);

    /* The first sets the totals. Once those of all parts have been added up, the second sets what follows them. */
    void (*softmax)(struct device *device, const struct logits *logits);
    void (*logprobs)(struct device *device, const struct logits *logits);

    /* Replaces the logits with the gradient of a loss, given its slope for each cell. */
    void (*softmax_backward)(struct device *device, const struct logits *logits, const struct slope *slopes);

    /* Gives the host one column per row, always in range. `scratch` is as large as the logits. */
    void (*draw)(struct device *device, const struct logits *logits, const struct draw *draws, float *scratch,
                 int32_t *columns);

    /* Gives the host each row's `count` highest columns, highest first, and of equal ones the first. */
    void (*rank)(struct device *device, const struct logits *logits, int count, int32_t *columns);

    double (*sum_of_squares)(struct device *device, const float *x, size_t count);
    void (*adamw)(struct device *device, const struct adamw *op);
};

static inline void recurrence_clear(struct device *device, const struct recurrence *recurrence)
{
    device->zero(device, recurrence->slots, (size_t)recurrence->slot_count * recurrence->slot_stride * sizeof(float));
}
