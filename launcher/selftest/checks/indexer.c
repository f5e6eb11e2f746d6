/* Checks of the indexer of sparse attention. */
#include "launcher/selftest/checks/chunks.h"
#include "launcher/selftest/checks/formula.h"

#include <math.h>

#define PLANE_WIDTH 16 /* so that most keys need several planes */

/* The checks write an indexer_shape as {heads, size, group, budget}. A layer in GLM's form has weights for its heads, a
 * LayerNorm and interleaved RoPE, and one in Qwen4's has two RMS norms. */
enum form { GLM, QWEN };

/* Returns an operation with a layer's weights and `rows` rows of inputs, but without a batch. */
static struct indexer make_layer(struct harness *h, enum form form, struct indexer_shape shape, int rope_size, int rows)
{
    struct indexer op = {shape, .epsilon = 0.25F, .angles = {.width = rope_size}, .interleaved = form == GLM};
    op.q = harness_activations(h, rows, shape.heads * shape.size);
    op.k = harness_activations(h, rows, shape.size);
    op.weights = form == GLM ? harness_tensor(h, DTYPE_F32, rows, shape.heads) : (struct tensor){0};
    op.query_norm = form == QWEN ? harness_floats(h, (size_t)shape.size) : NULL;
    op.key_norm = harness_floats(h, (size_t)shape.size);
    op.key_bias = form == GLM ? harness_floats(h, (size_t)shape.size) : NULL;
    op.frequencies = harness_floats(h, (size_t)rope_size / 2);
    op.amplitude = 1.25F;
    return op;
}

/* Returns the prepared operation for a batch, whose inputs are a copy of the layer's from `first_row` on. */
static struct indexer prepare(struct harness *h, struct indexer op, int first_row, struct forest forest)
{
    struct tensor *inputs[] = {&op.q, &op.k, &op.weights};
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        if (inputs[i]->data)
            *inputs[i] = harness_copy(h, tensor_rows(*inputs[i], first_row, forest_rows(forest)), forest.padding);
    op.batch = harness_batch(h, forest);
    op.angles = harness_blank(h, DTYPE_F32, op.batch->rows, op.angles.width);
    h->device->attention.rope_angles(
        h->device, &(struct rope_angles){op.batch->positions, op.frequencies, op.amplitude, op.angles});
    h->device->indexer.prepare(h->device, &op);
    return op;
}

/* Returns the scores, which are zero where they are not needed. */
static struct tensor score(struct harness *h, const struct indexer *op, int chunk_rows)
{
    struct tensor scores = {NULL, DTYPE_F32, op->batch->rows, op->batch->max_context / op->shape.group};
    scores.stride = h->stride(scores.width);
    scores.data = harness_zeros(h, (size_t)scores.rows * scores.stride);
    for (int first = 0; first < scores.rows; first += chunk_rows)
        h->device->indexer.score(h->device, op, first,
                                 tensor_rows(scores, first, MIN(chunk_rows, scores.rows - first)));
    return scores;
}

static void rotate(const struct indexer *op, int position, double *x)
{
    for (size_t i = 0, half = (size_t)op->angles.width / 2; i < half; i++) {
        double *first = &x[op->interleaved ? 2 * i : i], *second = &x[op->interleaved ? 2 * i + 1 : half + i];
        double angle = (float)position * op->frequencies[i], rotated = *first * cos(angle) - *second * sin(angle);
        *second = op->amplitude * (*second * cos(angle) + *first * sin(angle));
        *first = op->amplitude * rotated;
    }
}

/* Computes the key of a group of a segment's sequence, from all the batch's projected keys. */
static void key_formula(const struct indexer *op, const double *k, const struct segment *segment, int group,
                        double *key)
{
    size_t size = (size_t)op->shape.size;
    double mean = 0;
    for (int position = (group + 1) * op->shape.group - 1; position >= group * op->shape.group; position--) {
        while (position < segment->position)
            segment = &op->batch->segments[segment->parent];
        for (size_t i = 0; i < size; i++)
            key[i] += k[(size_t)(segment->first_row + position - segment->position) * size + i] / op->shape.group;
    }
    for (size_t i = 0; op->key_bias && i < size; i++)
        mean += key[i] / (double)size;
    for (size_t i = 0; i < size; i++)
        key[i] -= mean;
    formula_rms_norm(key, size, op->key_norm, op->epsilon, key);
    for (size_t i = 0; op->key_bias && i < size; i++)
        key[i] += op->key_bias[i];
    rotate(op, group * op->shape.group, key);
}

/* The inputs are q, k and the weights, before `prepare`. */
static void score_formula(const struct evaluation *e)
{
    const struct indexer *op = e->context;
    const struct batch_description *batch = op->batch;
    size_t heads = (size_t)op->shape.heads, size = (size_t)op->shape.size;
    for (size_t row = 0; row < (size_t)batch->rows && batch->row_segments[row] >= 0; row++) {
        double *queries = e->in[0] + row * heads * size;
        double *scores = e->out + row * (size_t)(batch->max_context / op->shape.group);
        for (size_t head = 0; head < heads; head++) {
            if (op->query_norm)
                formula_rms_norm(queries + head * size, size, op->query_norm, op->epsilon, queries + head * size);
            rotate(op, batch->positions[row], queries + head * size);
        }
        int groups = (batch->positions[row] + 1) / op->shape.group;
        for (int group = 0; groups > op->shape.budget && group < groups; group++) {
            double key[MAX_INDEX_HEAD_SIZE] = {0};
            key_formula(op, e->in[1], &batch->segments[batch->row_segments[row]], group, key);
            for (size_t head = 0; head < heads; head++)
                scores[group] += (e->in[2] ? e->in[2][row * heads + head] : 1) *
                                 fmax(formula_dot(queries + head * size, key, size), 0);
        }
    }
}

/* The sequences fork inside groups, and twice inside one group. The last has fewer positions than a group. */
static const struct segment tree[] = {{0, 75, 0, -1}, {75, 1, 37, 0},  {76, 9, 38, 1},
                                      {85, 3, 70, 0}, {88, 12, 0, -1}, {100, 2, 0, -1}};

static void run_tree(struct harness *h, enum form form, struct indexer_shape shape, int rope_size)
{
    struct forest forest = {tree, COUNT_OF(tree), 2};
    struct indexer layer = make_layer(h, form, shape, rope_size, forest_rows(forest));
    struct indexer op = prepare(h, layer, 0, forest);
    struct tensor scores = score(h, &op, op.batch->rows);
    harness_record(h, scores, ACTIVATIONS);
    harness_same_bits(h, scores, score(h, &op, 41));
    formula_check(h, &(struct formula){score_formula, &op, scores, .inputs = {{layer.q}, {layer.k}, {layer.weights}}});
}

/* A batch that is prepared and scored in row chunks gets the bits of the whole. */
static void run_chunks(struct harness *h, enum form form, struct indexer_shape shape, int rope_size)
{
    struct forest forest = forest_to_cut(43);
    struct indexer layer = make_layer(h, form, shape, rope_size, forest_rows(forest));
    struct indexer whole = prepare(h, layer, 0, forest);
    struct tensor expected = score(h, &whole, whole.batch->rows);
    for (int first = 0; first < expected.rows; first += forest.chunk_rows) {
        struct indexer op = layer;
        op.batch = harness_chunk(h, forest, first);
        op.angles = whole.angles;
        struct tensor *views[] = {&op.q, &op.k, &op.weights, &op.angles};
        for (size_t i = 0; i < COUNT_OF(views); i++)
            *views[i] = tensor_rows(*views[i], first, op.batch->rows);
        h->device->indexer.prepare(h->device, &op);
        struct tensor scores = score(h, &op, op.batch->rows);
        harness_same_bits(h, scores, tensor_columns(tensor_rows(expected, first, scores.rows), 0, scores.width));
    }
}

static void check_scores(struct harness *h)
{
    run_tree(h, GLM, (struct indexer_shape){11, 21, 1, 5}, 6);
    run_tree(h, QWEN, (struct indexer_shape){3, 70, 4, 2}, 66);
    run_chunks(h, QWEN, (struct indexer_shape){2, 10, 4, 2}, 6);
}

/* Returns the pages of one sequence, in reverse order and full of NaNs, and makes them the layer's cache. */
static void **make_pages(struct harness *h, struct indexer *layer, int length)
{
    size_t count = CEIL_DIV((size_t)length, KV_PAGE), plane = kv_plane_size(layer->k.dtype, PLANE_WIDTH);
    layer->cache = (struct kv_layout){count * plane, 1};
    layer->keys_per_plane = indexer_keys_per_plane(layer->shape.size, PLANE_WIDTH);
    char *memory = harness_nans(h, (size_t)(1 + CEIL_DIV(KV_PAGE, layer->keys_per_plane)) * count * plane);
    void **pages = harness_host(h, count, sizeof *pages);
    for (size_t i = 0; i < count; i++)
        pages[i] = memory + (count - 1 - i) * plane;
    return pages;
}

/* A sequence that is sampled in steps gets the trainer's bits. The first step needs no scores, so it has no queries. */
static void run_steps(struct harness *h, enum form form, struct indexer_shape shape, int rope_size)
{
    static const int steps[] = {4, 1, 26, 1, 1, 1, 70, 2, 1};
    const int length = 107;
    struct indexer layer = make_layer(h, form, shape, rope_size, length);
    struct indexer trainer = prepare(h, layer, 0, (struct forest){&(struct segment){0, length, 0, -1}, 1});
    struct tensor expected = score(h, &trainer, length);
    void **pages = make_pages(h, &layer, length);
    for (int i = 0, position = 0; position < length; position += steps[i++]) {
        struct indexer op = layer;
        op.q.data = i > 0 ? op.q.data : NULL;
        op = prepare(h, op, position,
                     (struct forest){&(struct segment){0, steps[i], position, -1, .pages = pages}, 1, i % 2});
        if (i == 0)
            continue;
        struct tensor scores = tensor_rows(score(h, &op, op.batch->rows), 0, steps[i]);
        harness_record(h, scores, ACTIVATIONS);
        harness_same_bits(h, scores, tensor_columns(tensor_rows(expected, position, steps[i]), 0, scores.width));
    }
}

static void check_pages(struct harness *h)
{
    run_steps(h, GLM, (struct indexer_shape){3, 34, 1, 4}, 4);
    run_steps(h, QWEN, (struct indexer_shape){2, 20, 3, 1}, 20);
}

static struct selection_mask blank_mask(struct harness *h, const struct batch_description *batch)
{
    size_t stride = selection_stride(batch->max_context);
    return (struct selection_mask){harness_nans(h, (size_t)batch->rows * stride * sizeof(uint32_t)), stride};
}

/* Returns whether a row selects a position, by the definition. */
static bool selects(struct indexer_shape shape, const float *scores, int row_position, int position)
{
    int groups = (row_position + 1) / shape.group, own = position / shape.group, better = 0;
    for (int other = 0; own < groups && other < groups; other++)
        better += scores[other] > scores[own] || (scores[other] == scores[own] && other < own);
    return better < shape.budget;
}

/* Each row's scores are of one kind: few values of both signs, with both zeros; all equal; or mostly distinct. */
static float *make_scores(struct harness *h, int rows, int width)
{
    float *scores = harness_host(h, (size_t)rows * (size_t)width, sizeof *scores);
    for (int i = 0; i < rows * width; i++) {
        float value = harness_random(h);
        int kind = i / width % 4;
        scores[i] = kind == 0 ? roundf(2 * value) : kind == 1 ? -3 : value * harness_random(h);
    }
    return scores;
}

/* The rows lie on both sides of the budget, and far beyond it. The reference records what the definition gives. */
static void run_selection(struct harness *h, struct indexer_shape shape, int context)
{
    enum { ROWS = 12, PADDING = 1, FIRST_CHUNK = 5 };
    const struct segment segments[] = {{0, 7, shape.budget * shape.group - 2, -1}, {7, 5, context - 5, -1}};
    struct indexer op = {shape, harness_batch(h, (struct forest){segments, COUNT_OF(segments), PADDING})};
    struct tensor scores = {NULL, DTYPE_F32, ROWS + PADDING, context / shape.group, (size_t)(context / shape.group)};
    const float *values = make_scores(h, scores.rows, scores.width);
    scores.data = harness_upload(h, values, tensor_extent(scores), 1);
    struct selection_mask mask = blank_mask(h, op.batch), host = mask;
    h->device->indexer.select(h->device, &op, 0, tensor_rows(scores, 0, FIRST_CHUNK), mask);
    h->device->indexer.select(h->device, &op, FIRST_CHUNK, tensor_rows(scores, FIRST_CHUNK, scores.rows - FIRST_CHUNK),
                              mask);
    host.bits = harness_host(h, ROWS * mask.stride, sizeof *host.bits);
    h->device->download(h->device, host.bits, mask.bits, ROWS * mask.stride * sizeof *host.bits);
    int32_t *selected = harness_host(h, (size_t)context, sizeof *selected);
    for (int row = 0; row < ROWS; row++) {
        const struct segment *segment = &segments[row >= segments[1].first_row];
        int last = segment->position + row - segment->first_row;
        for (int position = 0; position <= last; position++)
            selected[position] = h->is_reference ? selects(shape, values + (size_t)row * scores.stride, last, position)
                                                 : selection_has(host, row, position);
        harness_record_integers(h, selected, (size_t)last + 1);
    }
}

static void check_selection(struct harness *h)
{
    run_selection(h, (struct indexer_shape){.group = 1, .budget = 530}, 1101);
    run_selection(h, (struct indexer_shape){.group = 3, .budget = 11}, 290);
}

static void run_aligned(struct harness *h, enum form form, struct indexer_shape shape, int rows)
{
    struct indexer layer = make_layer(h, form, shape, 64, rows);
    struct indexer op = prepare(h, layer, 0, (struct forest){&(struct segment){0, rows, 0, -1}, 1});
    struct tensor scores = score(h, &op, rows);
    struct selection_mask mask = blank_mask(h, op.batch);
    harness_record(h, scores, ACTIVATIONS);
    while (harness_repeat(h, (double)rows * scores.width * op.q.width)) {
        if (h->large)
            h->device->indexer.score(h->device, &op, 0, scores);
        h->device->indexer.select(h->device, &op, 0, scores, mask);
    }
}

static void check_aligned(struct harness *h)
{
    run_aligned(h, GLM, (struct indexer_shape){32, 128, 1, MAX(h->large / 8, 1)}, h->large ? h->large : 40);
    run_aligned(h, QWEN, (struct indexer_shape){4, 256, 4, MAX(h->large / 32, 1)}, h->large ? h->large : 160);
}

const struct check indexer_checks[] = {
    {"indexer", check_scores},
    {"indexer-pages", check_pages},
    {"indexer-selection", check_selection},
    {"indexer-aligned", check_aligned, ALL_SHAPES, "FLOP"},
    {0},
};
