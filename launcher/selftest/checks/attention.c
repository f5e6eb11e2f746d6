#include "launcher/selftest/checks/attention.h"

struct head_shape attention_large_heads(const struct harness *h, int size)
{
    int keys = CEIL_DIV(h->large, 4 * size);
    return (struct head_shape){4 * keys, keys, size, 4};
}

struct test_layer attention_layer(struct harness *h, struct head_shape heads, int rope_size, bool norms, bool gated)
{
    struct test_layer layer = {heads, rope_size, gated, harness_floats(h, (size_t)rope_size / 2)};
    layer.query_norm = norms ? harness_floats(h, (size_t)heads.size) : NULL;
    layer.key_norm = norms ? harness_floats(h, (size_t)heads.size) : NULL;
    return layer;
}

struct test_layer attention_masked_layer(struct harness *h, struct head_shape heads, int window, bool sparse)
{
    float *sinks = harness_host(h, (size_t)heads.queries, sizeof *sinks);
    for (int i = 0; i < heads.queries; i++)
        sinks[i] = 4 * harness_random(h);
    return (struct test_layer){heads, .scale = 0.3F, .window = window,
                               .sinks = harness_upload(h, sinks, (size_t)heads.queries, sizeof *sinks),
                               .sparse = sparse};
}

/* Whole pages are left out, for some rows or for many in turn, and often the first ones. A row does not always select
 * itself. The bits after its own position are not all zero, and must be ignored. */
static bool selects(int window, int position, int key)
{
    int page = key / KV_PAGE;
    if (key == MAX(position - position % 3, window_start(window, position)))
        return true;
    return (page + position / 70) % 3 == 1 && (page + position / 9) % 4 > 0 && (key * 7 + position) % 5 < 2;
}

static struct selection_mask make_selection(struct harness *h, int window, struct forest forest,
                                            const struct batch_description *batch)
{
    size_t stride = selection_stride(batch->max_context), words = (size_t)batch->rows * stride;
    uint32_t *bits = harness_host(h, words, sizeof *bits);
    for (const struct segment *segment = forest.segments; segment < forest.segments + forest.count; segment++)
        for (int i = 0; i < segment->rows; i++)
            for (int key = 0; key < batch->max_context; key++)
                bits[(size_t)(segment->first_row + i) * stride + (size_t)key / 32] |=
                    (uint32_t)selects(window, segment->position + i, key) << key % 32;
    return (struct selection_mask){harness_upload(h, bits, words, sizeof *bits), stride};
}

struct tensor attention_qkv(struct harness *h, struct test_layer layer, int rows)
{
    return harness_activations(h, rows,
                               ((1 + layer.gated) * layer.heads.queries + 2 * layer.heads.keys) * layer.heads.size);
}

/* Sets q and k. Without norms or gates they are the columns of qkv, and are prepared in place. */
static void add_queries_and_keys(struct harness *h, struct attention *op)
{
    op->q = tensor_columns(op->qkv, 0, op->heads.queries * op->heads.size);
    op->k = attention_keys(op, op->qkv);
    if (op->query_norm || op->gated) {
        op->q = harness_blank(h, op->q.dtype, op->q.rows, op->q.width);
        op->k = harness_blank(h, op->k.dtype, op->k.rows, op->k.width);
    }
}

struct attention attention_make(struct harness *h, struct test_layer layer, struct tensor qkv, struct forest forest)
{
    struct device *device = h->device;
    const struct batch_description *batch = harness_batch(h, forest);
    struct attention op = {layer.heads, batch, .qkv = qkv, .gated = layer.gated};
    op.query_norm = layer.query_norm;
    op.key_norm = layer.key_norm;
    op.epsilon = layer.query_norm ? 0.5F : 0;
    op.scale = layer.scale;
    op.window = layer.window;
    op.sinks = layer.sinks;
    if (layer.sparse)
        op.selection = make_selection(h, layer.window, forest, batch);
    op.angles = harness_blank(h, DTYPE_F32, batch->rows, layer.rope_size);
    if (layer.rope_size > 0)
        device->attention.rope_angles(device, &(struct rope_angles){batch->positions, layer.frequencies, 1, op.angles});
    add_queries_and_keys(h, &op);
    op.out = harness_blank(h, qkv.dtype, batch->rows, op.q.width);
    op.logsumexps = harness_nans(h, (size_t)batch->rows * (size_t)op.heads.queries * sizeof(float));
    op.workspace = harness_nans(h, device->attention.workspace(device, &op.heads, batch, !batch->paged));
    return op;
}

/* The context of the formulas, whose inputs are the three parts of qkv: queries with their gates, keys and values. */
struct attention_context {
    const struct attention *op;
    const float *frequencies;
    int rows; /* without the padding */
};

/* Applies the norm and RoPE in place. The angle is an fp32 product, as it is where the models are trained. */
static void prepare_head(const struct attention_context *c, int row, const float *norm, double *x)
{
    if (norm)
        formula_rms_norm(x, (size_t)c->op->heads.size, norm, c->op->epsilon, x);
    for (int i = 0, half = c->op->angles.width / 2; i < half; i++) {
        double angle = (float)c->op->batch->positions[row] * c->frequencies[i], first = x[i], second = x[half + i];
        x[i] = first * cos(angle) - second * sin(angle);
        x[half + i] = second * cos(angle) + first * sin(angle);
    }
}

/* The output is like qkv, with the queries and the keys prepared. */
static void prepare_formula(const struct evaluation *e)
{
    const struct attention_context *c = e->context;
    const struct attention *op = c->op;
    size_t pitch = attention_query_pitch(op), size = op->heads.size;
    size_t queries = op->heads.queries * pitch, keys = op->k.width;
    for (int row = 0; row < c->rows; row++) {
        double *q = e->out + (size_t)row * op->qkv.width, *k = q + queries;
        memcpy(q, e->in[0] + row * queries, queries * sizeof *q);
        memcpy(k, e->in[1] + row * keys, keys * sizeof *k);
        memcpy(k + keys, e->in[2] + row * keys, keys * sizeof *k);
        for (size_t i = 0; i < queries; i += pitch)
            prepare_head(c, row, op->query_norm, q + i);
        for (size_t i = 0; i < keys; i += size)
            prepare_head(c, row, op->key_norm, k + i);
    }
}

static void attend(const struct attention *op, const double *qkv, int row, int head, double *out)
{
    const struct head_shape *heads = &op->heads;
    const struct segment *segment = &op->batch->segments[op->batch->row_segments[row]];
    size_t size = heads->size, width = op->qkv.width, pitch = attention_query_pitch(op);
    size_t key_column = heads->queries * pitch + (heads->group_offset + head) / heads->group * size;
    const double *query = qkv + row * width + head * pitch;
    double total = op->sinks ? exp((double)op->sinks[head]) : 0,
           scale = op->scale != 0 ? op->scale : 1 / sqrt(heads->size);
    for (int position = op->batch->positions[row]; position >= 0; position--) {
        if ((op->window > 0 && op->batch->positions[row] - position >= op->window) ||
            (op->selection.bits && !selection_has(op->selection, row, position)))
            continue;
        while (position < segment->position)
            segment = &op->batch->segments[segment->parent];
        const double *key = qkv + (segment->first_row + position - segment->position) * width + key_column;
        double weight = exp(scale * formula_dot(query, key, size));
        total += weight;
        for (size_t i = 0; i < size; i++)
            out[i] += weight * key[heads->keys * size + i];
    }
    for (size_t i = 0; i < size; i++)
        out[i] *= (op->gated ? formula_sigmoid(query[size + i]) : 1) / total;
}

static void attention_formula(const struct evaluation *e)
{
    const struct attention_context *c = e->context;
    struct evaluation prepared = *e;
    prepared.out = harness_host(e->h, (size_t)c->rows * c->op->qkv.width, sizeof(double));
    prepare_formula(&prepared);
    double *out = e->out;
    for (int row = 0; row < c->rows; row++)
        for (int head = 0; head < c->op->heads.queries; head++, out += c->op->heads.size)
            attend(c->op, prepared.out, row, head, out);
}

/* Fills in the three inputs of a formula. `dqkv` may be left out. */
static void split_qkv(const struct attention *op, struct tensor qkv, struct tensor dqkv, struct formula_input *inputs)
{
    int queries = op->heads.queries * attention_query_pitch(op);
    inputs[0] = (struct formula_input){tensor_columns(qkv, 0, queries), tensor_columns(dqkv, 0, queries)};
    inputs[1] = (struct formula_input){attention_keys(op, qkv), attention_keys(op, dqkv)};
    inputs[2] = (struct formula_input){attention_values(op, qkv), attention_values(op, dqkv)};
}

void attention_check_results(struct harness *h, struct test_layer layer, const struct attention *op, struct tensor qkv,
                             struct tensor out, struct tensor dout, struct tensor dqkv)
{
    struct attention_context context = {op, layer.frequencies, out.rows};
    struct formula formula = {attention_formula, &context, out, dout};
    split_qkv(op, qkv, dqkv, formula.inputs);
    harness_record(h, out, ACTIVATIONS);
    harness_record(h, tensor_of_floats(op->logsumexps, out.rows * layer.heads.queries), FP32);
    for (int i = 0; i < 3; i++)
        harness_record(h, formula.inputs[i].gradient, ACTIVATIONS);
    formula_check(h, &formula);
}

/* `out` is after the gates. Both tensors leave out the padding. */
struct pass_results {
    struct attention op;
    struct tensor out, dqkv;
};

/* Runs both passes on copies of the inputs. `work` is 0 unless they are to be timed. */
static struct pass_results run_passes(struct harness *h, struct test_layer layer, struct forest forest,
                                      struct tensor qkv, struct tensor dout, double work)
{
    struct device *device = h->device;
    struct attention op = attention_make(h, layer, harness_copy(h, qkv, forest.padding), forest);
    struct tensor out = layer.gated ? harness_copy(h, op.out, 0) : op.out;
    struct tensor dqkv = harness_blank(h, qkv.dtype, op.qkv.rows, qkv.width);
    dout = harness_copy(h, dout, forest.padding);
    if (layer.rope_size > 0)
        device->attention.prepare(device, &op);
    for (bool first = true; work > 0 ? harness_repeat(h, work) : first; first = false) {
        device->attention.forward(device, &op);
        if (layer.gated) {
            device->attention.gate(device, &op, out);
            device->attention.gate_backward(device, &op, dout, dqkv);
        }
        device->attention.backward(device, &op, dout, dqkv);
    }
    if (layer.rope_size > 0)
        device->attention.prepare_backward(device, &op, dqkv);
    return (struct pass_results){op, tensor_rows(out, 0, qkv.rows), tensor_rows(dqkv, 0, qkv.rows)};
}

/* If the last segment is a tree of its own after others, it must get the same bits alone. */
static void run_forest(struct harness *h, struct test_layer layer, struct forest forest)
{
    struct segment last = forest.segments[forest.count - 1];
    int rows = forest_rows(forest), queries = layer.heads.queries * layer.heads.size;
    struct tensor qkv = attention_qkv(h, layer, rows), dout = harness_activations(h, rows, queries);
    double work = 7.0 * queries * last.rows * rows; /* as it is usually counted, for sequences of one length */
    struct pass_results all = run_passes(h, layer, forest, qkv, dout, work);
    attention_check_results(h, layer, &all.op, qkv, all.out, dout, all.dqkv);
    if (forest.count == 1 || last.parent >= 0)
        return;
    struct pass_results alone =
        run_passes(h, layer, (struct forest){&(struct segment){0, last.rows, 0, -1}, 1},
                   tensor_rows(qkv, last.first_row, last.rows), tensor_rows(dout, last.first_row, last.rows), 0);
    harness_same_bits(h, alone.out, tensor_rows(all.out, last.first_row, last.rows));
    harness_same_bits(h, alone.dqkv, tensor_rows(all.dqkv, last.first_row, last.rows));
}

static void run_long_sequences(struct harness *h, int head_size)
{
    int rows = h->large / 2;
    run_forest(h, (struct test_layer){attention_large_heads(h, head_size)},
               (struct forest){(struct segment[]){{0, rows, 0, -1}, {rows, rows, 0, -1}}, 2});
}

static void check_attention(struct harness *h)
{
    /* A root, a branch from its middle, a branch from the end of that, two more of the root, and two more trees. */
    static const struct segment trees[] = {{0, 70, 0, -1},   {70, 35, 50, 0}, {105, 3, 85, 1}, {108, 2, 9, 0},
                                           {110, 40, 70, 0}, {150, 1, 0, -1}, {151, 45, 0, -1}};
    static const struct segment single = {0, 37, 0, -1}, tokens[] = {{0, 1, 0, -1}, {1, 2, 1, 0}};
    if (h->large) {
        run_long_sequences(h, 128);
        return;
    }
    run_forest(h, (struct test_layer){awkward_heads}, (struct forest){trees, COUNT_OF(trees), 3});
    run_forest(h, (struct test_layer){{7, 1, 2, 7}}, (struct forest){tokens, COUNT_OF(tokens), 1});
    run_forest(h, (struct test_layer){{2, 1, 96, 2}}, (struct forest){&single, 1});
    run_forest(h, (struct test_layer){{1, 1, 202, 1}}, (struct forest){&single, 1});
}

/* The branch goes past the position at which a GPU first splits the keys. */
static void check_attention_aligned(struct harness *h)
{
    static const struct segment tree[] = {{0, 250, 0, -1}, {250, 50, 240, 0}}, single = {0, 70, 0, -1};
    if (h->large) {
        run_long_sequences(h, 64);
        return;
    }
    run_forest(h, (struct test_layer){{1, 1, 64, 1}}, (struct forest){tree, COUNT_OF(tree)});
    run_forest(h, (struct test_layer){{4, 2, 128, 2}}, (struct forest){&single, 1});
    run_forest(h, attention_masked_layer(h, (struct head_shape){2, 1, 64, 2}, 32, false), (struct forest){&single, 1});
}

static void check_attention_wide(struct harness *h)
{
    static const struct segment tree[] = {{0, 80, 0, -1}, {80, 20, 40, 0}};
    if (h->large)
        run_long_sequences(h, 256);
    else
        run_forest(h, (struct test_layer){wide_heads}, (struct forest){tree, COUNT_OF(tree)});
}

/* The windows reach back into one or two ancestors, or end just short of them. The second tree goes past the position
 * at which a GPU first splits the keys. */
static void check_attention_masks(struct harness *h)
{
    static const struct segment trees[] = {
        {0, 110, 0, -1}, {110, 35, 75, 0}, {145, 30, 100, 1}, {175, 2, 9, 0}, {177, 45, 0, -1}};
    static const struct segment long_tree[] = {{0, 280, 0, -1}, {280, 50, 270, 0}};
    const struct forest forest = {trees, COUNT_OF(trees), 1};
    run_forest(h, attention_masked_layer(h, awkward_heads, 37, false), forest);
    run_forest(h, attention_masked_layer(h, awkward_heads, 0, true), forest);
    run_forest(h, attention_masked_layer(h, (struct head_shape){1, 1, 8, 1}, 2, false), forest);
    run_forest(h, attention_masked_layer(h, (struct head_shape){1, 1, 8, 1}, 150, true),
               (struct forest){long_tree, COUNT_OF(long_tree)});
}

static void check_attention_edges(struct harness *h)
{
    /* A root, a branch from its middle, a branch of that, and a second tree of one token. */
    static const struct segment trees[] = {{0, 140, 0, -1}, {140, 51, 100, 0}, {191, 3, 151, 1}, {194, 1, 0, -1}};
    const struct forest bare = {trees, COUNT_OF(trees)}, padded = {trees, COUNT_OF(trees), 1};
    run_forest(h, attention_layer(h, (struct head_shape){2, 1, 16, 2}, 16, false, false), bare);
    run_forest(h, attention_layer(h, awkward_heads, 6, true, true), padded);
    run_forest(h, attention_layer(h, (struct head_shape){1, 1, 38, 1}, 38, true, false), bare);
    run_forest(h, attention_layer(h, (struct head_shape){2, 2, 2, 1}, 2, false, true), padded);
}

/* Runs the norms, RoPE and the gates both ways, without attention between them. The angles are random numbers. */
static void run_head_ops(struct harness *h, struct head_shape heads, int rope_size, bool norms, bool gated)
{
    struct device *device = h->device;
    int rows = h->large ? h->large : 13;
    struct attention op = {heads, harness_batch(h, (struct forest){&(struct segment){0, rows, 0, -1}, 1})};
    op.qkv = attention_qkv(h, (struct test_layer){heads, .gated = gated}, rows);
    op.gated = gated;
    op.query_norm = norms ? harness_floats(h, (size_t)heads.size) : NULL;
    op.key_norm = norms ? harness_floats(h, (size_t)heads.size) : NULL;
    op.epsilon = 0.1F;
    op.angles = harness_tensor(h, DTYPE_F32, rows, rope_size);
    add_queries_and_keys(h, &op);
    struct tensor dqkv = harness_activations(h, rows, op.qkv.width);
    while (harness_repeat(h, (norms ? 5.0 : 4.0) * (double)(tensor_bytes(op.q) + tensor_bytes(op.k)))) {
        device->attention.prepare(device, &op);
        device->attention.prepare_backward(device, &op, dqkv);
    }
    harness_record(h, op.q, ACTIVATIONS);
    harness_record(h, op.k, ACTIVATIONS);
    harness_record(h, dqkv, ACTIVATIONS);
    if (!gated)
        return;
    struct tensor dout = harness_activations(h, rows, op.q.width);
    op.out = harness_activations(h, rows, op.q.width);
    dqkv = harness_activations(h, rows, op.qkv.width);
    device->attention.gate_backward(device, &op, dout, dqkv);
    device->attention.gate(device, &op, op.out);
    harness_record(h, op.out, ACTIVATIONS);
    harness_record(h, dout, ACTIVATIONS);
    harness_record(h, dqkv, ACTIVATIONS);
}

static void run_angles(struct harness *h)
{
    static const float frequencies[] = {1, 0.1F, 0.01F};
    int32_t positions[40];
    for (int32_t row = 0; row < (int32_t)COUNT_OF(positions); row++)
        positions[row] = row * row * row * row % 65536 * 99;
    struct tensor angles = harness_tensor(h, DTYPE_F32, COUNT_OF(positions), 2 * COUNT_OF(frequencies));
    h->device->attention.rope_angles(
        h->device, &(struct rope_angles){harness_upload(h, positions, 1, sizeof positions),
                                         harness_upload(h, frequencies, 1, sizeof frequencies), 1.25F, angles});
    harness_record(h, angles, FP32);
}

static void check_rope(struct harness *h)
{
    if (h->large) {
        run_head_ops(h, attention_large_heads(h, 128), 128, true, false);
        return;
    }
    run_angles(h);
    run_head_ops(h, awkward_heads, 22, false, false);
    run_head_ops(h, awkward_heads, 6, true, true);
    run_head_ops(h, (struct head_shape){1, 1, 74, 1}, 20, false, true);
    run_head_ops(h, wide_heads, 18, true, false);
    run_head_ops(h, awkward_heads, 0, true, false);
    pages_compare_prepared_keys(h);
}

static void check_rope_aligned(struct harness *h)
{
    run_head_ops(h, (struct head_shape){8, 2, 256, 4}, 64, true, true);
    if (h->large)
        return;
    run_head_ops(h, (struct head_shape){8, 2, 128, 4}, 128, true, false);
    run_head_ops(h, (struct head_shape){8, 2, 64, 4}, 64, false, false);
}

/* RoPE alone rotates pairs in place, and its backward pass rotates them back. */
static void check_rope_edges(struct harness *h)
{
    static const int sizes[] = {2, 16, 38, 512};
    static const struct segment single = {0, 5, 0, -1};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct test_layer layer = attention_layer(h, (struct head_shape){1, 1, sizes[i], 1}, sizes[i], false, false);
        struct tensor qkv = attention_qkv(h, layer, single.rows);
        struct attention op = attention_make(h, layer, harness_copy(h, qkv, 0), (struct forest){&single, 1});
        struct attention_context context = {&op, layer.frequencies, single.rows};
        struct formula formula = {prepare_formula, &context, op.qkv};
        split_qkv(&op, qkv, (struct tensor){0}, formula.inputs);
        h->device->attention.prepare(h->device, &op);
        formula_check(h, &formula);
        h->device->attention.prepare_backward(h->device, &op, op.qkv);
        formula_expect(h, op.qkv, qkv, FORMULA);
    }
}

const struct check attention_checks[] = {
    {"attention", check_attention, ALL_SHAPES, "FLOP"},
    {"attention-aligned", check_attention_aligned, ALL_SHAPES, "FLOP"},
    {"attention-wide-aligned", check_attention_wide, ALL_SHAPES, "FLOP"},
    {"attention-masks", check_attention_masks},
    {"attention-edges", check_attention_edges, UNIT_TESTS_ONLY},
    {0},
};

const struct check rope_checks[] = {
    {"rope", check_rope, ALL_SHAPES, "B"},
    {"rope-aligned", check_rope_aligned, ALL_SHAPES, "B"},
    {"rope-edges", check_rope_edges, UNIT_TESTS_ONLY},
    {0},
};
