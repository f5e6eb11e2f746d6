/* Checks of latent attention. The formula is the expanded form, as the models define it. */
#include "kernels/latent_backward.h"
#include "launcher/selftest/checks/chunks.h"
#include "launcher/selftest/checks/formula.h"

/* The checks write a latent_shape as {heads, latent, rope, key, value}. */
static const struct latent_shape awkward_shape = {3, 21, 6, 11, 13};

/* A layer with its inputs and its selection, for all the rows of a forest. */
struct latent_case {
    struct latent_attention op; /* without a batch or outputs */
    struct tensor plain[2];     /* K and V, on the host */
    int rows;
};

/* On a GPU, these are the heads of one of eight ranks of DeepSeek-V3. */
static struct latent_shape published_shape(const struct harness *h)
{
    return (struct latent_shape){h->large ? h->large / 256 : 4, 512, 64, 128, 128};
}

/* The angles are random numbers. The scale gives the scores a variance of about 1. */
static struct latent_case make_case(struct harness *h, struct latent_shape s, int rows, bool interleaved)
{
    struct matrix weights[] = {{NULL, DTYPE_BF16, s.latent, s.key}, {NULL, DTYPE_BF16, s.value, s.latent}};
    struct latent_case c = {{s, .epsilon = 0.1F, .interleaved = interleaved}, .rows = rows};
    harness_matrices(h, weights, c.plain, COUNT_OF(weights), s.heads);
    c.op.key_weights = weights[0];
    c.op.value_weights = weights[1];
    c.op.scale = 4 / sqrtf((float)(s.latent * s.key));
    c.op.q = harness_activations(h, rows, s.heads * (s.key + s.rope));
    c.op.compressed = harness_activations(h, rows, s.latent + s.rope);
    c.op.latent_norm = harness_floats(h, (size_t)s.latent);
    c.op.angles = harness_tensor(h, DTYPE_F32, rows, s.rope);
    return c;
}

/* Selects each position with that probability, and at least one for each row. The bits beyond a row's own position are
 * drawn too, and must be ignored. */
static void select_positions(struct harness *h, struct latent_case *c, struct forest forest, float probability)
{
    size_t stride = selection_stride(c->rows);
    uint32_t *bits = harness_host(h, (size_t)c->rows * stride, sizeof *bits);
    for (const struct segment *segment = forest.segments; segment < forest.segments + forest.count; segment++) {
        for (int i = 0; i < segment->rows; i++) {
            uint32_t *row = bits + (size_t)(segment->first_row + i) * stride;
            int own = segment->position + i, count = 0;
            for (int position = 0; position < 32 * (int)stride; position++) {
                bool selected = harness_random(h) < 2 * probability - 1 || (position == own && count == 0);
                row[position / 32] |= (uint32_t)selected << position % 32;
                count += selected && position <= own;
            }
            c->op.max_selected = MAX(c->op.max_selected, count);
        }
    }
    c->op.selection = (struct selection_mask){harness_upload(h, bits, (size_t)c->rows * stride, sizeof *bits), stride};
}

/* Returns the operation for a batch of the case's rows from `first_row` on, after `prepare`. */
static struct latent_attention prepare(struct harness *h, const struct latent_case *c, struct forest forest,
                                       int first_row)
{
    struct device *device = h->device;
    struct latent_attention op = c->op;
    int rows = forest_rows(forest);
    op.batch = harness_batch(h, forest);
    op.q = harness_copy(h, tensor_rows(op.q, first_row, rows), forest.padding);
    op.compressed = harness_copy(h, tensor_rows(op.compressed, first_row, rows), forest.padding);
    op.angles = harness_copy(h, tensor_rows(op.angles, first_row, rows), forest.padding);
    op.selection = selection_rows(op.selection, first_row);
    op.keys = harness_blank(h, op.q.dtype, op.q.rows, op.compressed.width);
    op.out = harness_blank(h, op.q.dtype, op.q.rows, op.shape.heads * op.shape.value);
    op.logsumexps = harness_nans(h, (size_t)op.q.rows * (size_t)op.shape.heads * sizeof(float));
    op.workspace = harness_nans(h, device->latent.workspace(device, &op));
    device->latent.prepare(device, &op);
    return op;
}

struct latent_context {
    const struct latent_case *c;
    const struct batch_description *batch;
};

static void rotate(const struct latent_attention *op, int row, const double *x, double *out)
{
    const float *angles = tensor_floats(op->angles, (size_t)row);
    for (int i = 0, half = op->shape.rope / 2; i < half; i++) {
        double first = x[op->interleaved ? 2 * i : i], second = x[op->interleaved ? 2 * i + 1 : half + i];
        out[i] = first * angles[i] - second * angles[half + i];
        out[half + i] = second * angles[i] + first * angles[half + i];
    }
}

/* Returns one head's key and then its value, for each row. */
static double *expand(const struct evaluation *e, const struct latent_case *c, size_t head)
{
    const struct latent_shape *s = &c->op.shape;
    size_t latent = s->latent, key = s->key, rope = s->rope, value = s->value;
    double *all = harness_host(e->h, c->rows * (key + rope + value), sizeof *all), *out = all;
    double *normed = harness_host(e->h, latent, sizeof *normed);
    for (int row = 0; row < c->rows; row++, out += key + rope + value) {
        formula_rms_norm(e->in[1] + row * latent, latent, c->op.latent_norm, c->op.epsilon, normed);
        rotate(&c->op, row, e->in[2] + row * rope, out + key);
        for (size_t k = 0; k < latent; k++) {
            for (size_t i = 0; i < key; i++)
                out[i] += normed[k] * dtype_read(c->plain[0].dtype, c->plain[0].data, (head * latent + k) * key + i);
            for (size_t i = 0; i < value; i++)
                out[key + rope + i] +=
                    normed[k] * dtype_read(c->plain[1].dtype, c->plain[1].data, (head * value + i) * latent + k);
        }
    }
    return all;
}

/* The inputs are q, the latents and the rotary keys. */
static void latent_formula(const struct evaluation *e)
{
    const struct latent_context *context = e->context;
    const struct latent_attention *op = &context->c->op;
    size_t heads = op->shape.heads, key = op->shape.key, size = key + op->shape.rope, value = op->shape.value;
    double *query = harness_host(e->h, size, sizeof *query);
    for (size_t head = 0; head < heads; head++) {
        const double *expanded = expand(e, context->c, head);
        for (int row = 0; row < context->c->rows; row++) {
            const double *q = e->in[0] + (row * heads + head) * size;
            rotate(op, row, q + key, (double *)memcpy(query, q, key * sizeof *q) + key);
            const struct segment *holder = &context->batch->segments[context->batch->row_segments[row]];
            double *out = e->out + (row * heads + head) * value, total = 0;
            for (int position = context->batch->positions[row]; position >= 0; position--) {
                while (position < holder->position)
                    holder = &context->batch->segments[holder->parent];
                if (op->selection.bits && !selection_has(op->selection, row, position))
                    continue;
                const double *kv = expanded + (holder->first_row + position - holder->position) * (size + value);
                double weight = exp(op->scale * formula_dot(query, kv, size));
                total += weight;
                for (size_t i = 0; i < value; i++)
                    out[i] += weight * kv[size + i];
            }
            for (size_t i = 0; i < value; i++)
                out[i] /= total;
        }
    }
}

/* Runs both passes for each row chunk of a prepared batch, whose output they must repeat to the bit. */
static void run_chunks(struct harness *h, const struct latent_attention *whole, struct forest forest,
                       struct tensor dout, struct tensor dq, struct tensor dcompressed)
{
    struct device *device = h->device;
    struct tensor dkeys = harness_scaled(h, dq.rows, dcompressed.width, 0);
    for (int first = (dq.rows - 1) / forest.chunk_rows * forest.chunk_rows; first >= 0; first -= forest.chunk_rows) {
        struct latent_attention op = *whole;
        op.batch = harness_chunk(h, forest, first);
        op.dkeys = dkeys;
        int rows = op.batch->rows;
        struct tensor *views[] = {&op.q, &op.compressed, &op.keys, &op.dkeys, &op.angles};
        for (size_t i = 0; i < COUNT_OF(views); i++)
            *views[i] = tensor_rows(*views[i], first, rows);
        op.selection = selection_rows(op.selection, first);
        op.out = harness_blank(h, dout.dtype, rows, dout.width);
        op.logsumexps = harness_nans(h, (size_t)rows * (size_t)op.shape.heads * sizeof(float));
        op.workspace =
            harness_nans(h, MAX(device->latent.workspace(device, &op), latent_backward_workspace(device, &op)));
        device->latent.forward(device, &op);
        harness_same_bits(h, op.out, tensor_rows(whole->out, first, rows));
        latent_backward(device, &op, tensor_rows(dout, first, rows), tensor_rows(dq, first, rows),
                        tensor_rows(dcompressed, first, rows));
    }
}

/* Runs both passes. With a `probability` above 0, there is a selection. */
static void run_forest(struct harness *h, struct latent_shape s, struct forest forest, bool interleaved,
                       float probability)
{
    struct device *device = h->device;
    struct latent_case c = make_case(h, s, forest_rows(forest), interleaved);
    if (probability > 0)
        select_positions(h, &c, forest, probability);
    struct latent_attention op = prepare(h, &c, forest, 0), backward = op;
    backward.workspace = harness_nans(h, latent_backward_workspace(device, &op));
    struct tensor dout = harness_activations(h, op.q.rows, op.out.width);
    struct tensor dq = harness_blank(h, op.q.dtype, op.q.rows, op.q.width);
    struct tensor dcompressed = harness_blank(h, op.q.dtype, op.q.rows, op.compressed.width);
    int multiply_adds = 2 * s.latent + s.rope + 3 * (s.key + s.rope) + 2 * s.value; /* for each query and key */
    while (harness_repeat(h, (double)multiply_adds * s.heads * c.rows * c.rows)) {
        device->latent.forward(device, &op);
        if (forest.chunk_rows > 0)
            run_chunks(h, &op, forest, dout, dq, dcompressed);
        else
            latent_backward(device, &backward, dout, dq, dcompressed);
    }
    struct formula formula = {latent_formula, &(struct latent_context){&c, op.batch}, tensor_rows(op.out, 0, c.rows),
                              tensor_rows(dout, 0, c.rows)};
    dcompressed = tensor_rows(dcompressed, 0, c.rows);
    formula.inputs[0] = (struct formula_input){c.op.q, tensor_rows(dq, 0, c.rows)};
    for (int i = 1, first = 0, width = s.latent; i < 3; i++, first = s.latent, width = s.rope)
        formula.inputs[i] = (struct formula_input){tensor_columns(c.op.compressed, first, width),
                                                   tensor_columns(dcompressed, first, width)};
    harness_record(h, formula.out, ACTIVATIONS);
    harness_record(h, tensor_of_floats(op.logsumexps, c.rows * s.heads), ACTIVATIONS);
    for (int i = 0; i < 3; i++)
        harness_record(h, formula.inputs[i].gradient, ACTIVATIONS);
    formula_check(h, &formula);
}

/* A root, a branch from its middle, a branch of that, and two more trees. They take more than one chunk. */
static const struct segment trees[] = {
    {0, 70, 0, -1}, {70, 35, 50, 0}, {105, 3, 85, 1}, {108, 1, 0, -1}, {109, 30, 0, -1}};

static void check_latent(struct harness *h)
{
    static const struct segment single = {0, 35, 0, -1}, tokens[] = {{0, 2, 0, -1}, {2, 2, 1, 0}};
    run_forest(h, awkward_shape, (struct forest){trees, COUNT_OF(trees), 3}, true, 0);
    run_forest(h, (struct latent_shape){2, 77, 18, 67, 91}, (struct forest){&single, 1}, false, 0);
    run_forest(h, (struct latent_shape){50, 9, 2, 3, 5}, (struct forest){tokens, COUNT_OF(tokens), 1}, false, 0);
}

static void check_latent_sparse(struct harness *h)
{
    run_forest(h, awkward_shape, (struct forest){trees, COUNT_OF(trees), 1}, true, 0.2F);
}

static void check_latent_chunks(struct harness *h)
{
    run_forest(h, (struct latent_shape){2, 13, 6, 5, 9}, forest_to_cut(43), true, 0);
    run_forest(h, (struct latent_shape){1, 9, 2, 3, 7}, forest_to_cut(107), false, 0.2F);
}

static void check_latent_aligned(struct harness *h)
{
    struct segment single = {0, h->large ? h->large / 2 : 40, 0, -1};
    run_forest(h, published_shape(h), (struct forest){&single, 1}, true, 0);
}

static void check_latent_chunks_aligned(struct harness *h)
{
    run_forest(h, published_shape(h), (struct forest){&(struct segment){0, 40, 0, -1}, 1, .chunk_rows = 20}, true, 0);
}

/* Gives the case a KV cache that is full of NaNs, and returns the pages, which lie in reverse order. */
static void **make_pages(struct harness *h, struct latent_case *c)
{
    size_t count = (size_t)CEIL_DIV(c->rows, KV_PAGE), plane = kv_plane_size(c->op.q.dtype, LATENT_PLANE_WIDTH);
    c->op.cache = (struct kv_layout){count * plane, 1};
    int planes = c->op.cache.first_plane + latent_planes(c->op.shape.latent) + latent_planes(c->op.shape.rope);
    char *memory = harness_nans(h, (size_t)planes * c->op.cache.plane_stride);
    void **pages = harness_host(h, count, sizeof *pages);
    for (size_t i = 0; i < count; i++)
        pages[i] = memory + (count - 1 - i) * plane;
    return pages;
}

/* Samples a sequence in steps of several lengths, which must get the trainer's bits. After the short steps, so many
 * padding rows follow the second time that a GPU counts itself busy, and leaves all of a query's keys to one block. */
static void run_steps(struct harness *h, struct latent_shape s, int length, float probability)
{
    static const int lengths[] = {1, 30, 2, 218, 7, 1, 35, 1, 1500};
    struct device *device = h->device;
    struct latent_case c = make_case(h, s, length, true), trained = c;
    struct forest whole = {&(struct segment){0, length, 0, -1}, 1};
    void **pages = make_pages(h, &c);
    if (probability > 0)
        select_positions(h, &c, whole, probability);
    struct latent_attention trainer = prepare(h, probability < 1 ? &c : &trained, whole, 0);
    device->latent.forward(device, &trainer);
    harness_record(h, trainer.out, ACTIVATIONS);
    struct segment step = {.parent = -1, .pages = pages};
    for (size_t i = 0; step.position < length; i++, step.position += step.rows) {
        step.rows = MIN(lengths[i % COUNT_OF(lengths)], length - step.position);
        for (int busy = 0; busy <= (step.rows < 10); busy++) {
            struct forest forest = {&step, 1, busy ? 2 * device->threads + 32 : (int)i % 2};
            struct latent_attention op = prepare(h, &c, forest, step.position);
            device->latent.forward(device, &op);
            harness_same_bits(h, tensor_rows(op.out, 0, step.rows), tensor_rows(trainer.out, step.position, step.rows));
            harness_same_bits(
                h, tensor_of_floats(op.logsumexps, step.rows * s.heads),
                tensor_of_floats(trainer.logsumexps + (ptrdiff_t)step.position * s.heads, step.rows * s.heads));
        }
    }
}

static void check_latent_pages(struct harness *h)
{
    run_steps(h, h->large ? published_shape(h) : awkward_shape, h->large ? h->large / 2 : 296, 0);
    run_steps(h, (struct latent_shape){2, 70, 4, 8, 8}, 40, 0);
}

/* A selection of everything must give the bits that the trainer gets without one. */
static void check_latent_sparse_pages(struct harness *h)
{
    run_steps(h, (struct latent_shape){1, 16, 2, 4, 4}, 296, 0.9F);
    run_steps(h, awkward_shape, 33, 1);
}

/* Runs the last step of a sequence, whose keys a GPU splits. */
static void run_decoding(struct harness *h, struct latent_shape s, int length, float probability)
{
    struct latent_case c = make_case(h, s, length, true);
    void **pages = make_pages(h, &c);
    int last = length - 1;
    prepare(h, &c, (struct forest){&(struct segment){0, last, 0, -1, .pages = pages}, 1}, 0);
    if (probability > 0)
        select_positions(h, &c, (struct forest){&(struct segment){last, 1, last, -1}, 1}, probability);
    struct latent_attention op =
        prepare(h, &c, (struct forest){&(struct segment){0, 1, last, -1, .pages = pages}, 1}, last);
    while (harness_repeat(h, (double)tensor_bytes(c.op.compressed)))
        h->device->latent.forward(h->device, &op);
    harness_record(h, op.out, ACTIVATIONS);
}

static void check_latent_decoding(struct harness *h)
{
    run_decoding(h, published_shape(h), h->large ? h->large : 290, 0);
}

/* The selection has more words than a GPU's block has threads. */
static void check_latent_sparse_decoding(struct harness *h)
{
    run_decoding(h, (struct latent_shape){1, 8, 2, 4, 4}, 8300, 0.04F);
}

const struct check latent_checks[] = {
    {"latent", check_latent},
    {"latent-sparse", check_latent_sparse},
    {"latent-aligned", check_latent_aligned, ALL_SHAPES, "FLOP"},
    {"latent-chunks", check_latent_chunks},
    {"latent-chunks-aligned", check_latent_chunks_aligned},
    {"latent-pages", check_latent_pages, ALL_SHAPES},
    {"latent-sparse-pages", check_latent_sparse_pages},
    {"latent-sparse-long", check_latent_sparse_decoding},
    {"latent-pages-aligned", check_latent_decoding, ALL_SHAPES, "B"},
    {0},
};
