/* Checks of attention, of its pages, and of the operations on heads around it. */
#include "launcher/selftest/trial.h"

static const struct head_shape wide_heads = {2, 1, 256, 2};

/* They start inside a group, as a rank's slice may. */
static const struct head_shape awkward_heads = {3, 2, 22, 3, 2};

/* On a GPU, those of Qwen3-8B for a size of 128, and of Qwen3.5-9B for 256. */
static struct head_shape large_heads(const struct trial *trial, int size)
{
    int keys = CEIL_DIV(trial->large, 4 * size);
    return (struct head_shape){4 * keys, keys, size, 4};
}

/* Full of NaNs. */
static struct tensor undefined_activations(struct trial *trial, int rows, int width)
{
    struct tensor tensor = {NULL, trial->device->activations, rows, width, tensor_stride(width)};
    tensor.data = trial_workspace(trial, tensor_extent(tensor));
    return tensor;
}

/* The first `rows` are given, and any others are NaNs. */
static struct tensor padded_copy(struct trial *trial, struct tensor given, int rows)
{
    struct tensor tensor = undefined_activations(trial, rows, given.width);
    trial->device->copy(trial->device, tensor.data, given.data, tensor_extent(given));
    return tensor;
}

/* Without norms, gates or RoPE. Its q and k are the columns of qkv. */
static struct attention plain_attention(struct trial *trial, struct head_shape heads, struct tensor qkv,
                                        const struct batch_description *batch)
{
    struct attention op = {heads, batch, .qkv = qkv, .q = tensor_columns(qkv, 0, heads.queries * heads.size)};
    op.k = attention_keys(&op, qkv);
    op.out = undefined_activations(trial, batch->rows, op.q.width);
    op.logsumexps = trial_workspace(trial, (size_t)batch->rows * (size_t)heads.queries * sizeof(float));
    op.workspace =
        trial_workspace(trial, trial->device->attention.workspace(trial->device, &heads, batch, !batch->paged));
    return op;
}

static struct tensor random_qkv(struct trial *trial, struct head_shape heads, int rows)
{
    return trial_activations(trial, rows, (heads.queries + 2 * heads.keys) * heads.size);
}

struct results {
    struct tensor out, logsumexps, dqkv;
};

/* Runs both passes. `work` is 0 unless they are to be timed. The results leave out the padding. */
static struct results train(struct trial *trial, struct head_shape heads, const struct batch_description *batch,
                            struct tensor qkv, struct tensor dout, double work)
{
    struct attention op = plain_attention(trial, heads, padded_copy(trial, qkv, batch->rows), batch);
    struct tensor dqkv = undefined_activations(trial, batch->rows, qkv.width);
    dout = padded_copy(trial, dout, batch->rows);
    for (bool first = true; work > 0 ? trial_repeats(trial, work) : first; first = false) {
        trial->device->attention.forward(trial->device, &op);
        trial->device->attention.backward(trial->device, &op, dout, dqkv);
    }
    return (struct results){tensor_rows(op.out, 0, qkv.rows), tensor_of_floats(op.logsumexps, qkv.rows * heads.queries),
                            tensor_rows(dqkv, 0, qkv.rows)};
}

/* If the last segment is a tree of its own after others, it must get the same bits alone. */
static void check_forest(struct trial *trial, struct head_shape heads, const struct segment *segments, int count,
                         int padding)
{
    struct segment last = segments[count - 1];
    int rows = last.first_row + last.rows, queries = heads.queries * heads.size, keys = heads.keys * heads.size;
    struct tensor qkv = random_qkv(trial, heads, rows), dout = trial_activations(trial, rows, queries);
    double work = 7.0 * queries * last.rows * rows; /* as it is usually counted, for sequences of one length */
    struct results all = train(trial, heads, trial_batch(trial, segments, count, padding), qkv, dout, work);
    trial_keep(trial, all.out, ACTIVATIONS);
    trial_keep(trial, all.logsumexps, FP32);
    trial_keep(trial, tensor_columns(all.dqkv, 0, queries), ACTIVATIONS);
    trial_keep(trial, tensor_columns(all.dqkv, queries, keys), ACTIVATIONS);
    trial_keep(trial, tensor_columns(all.dqkv, queries + keys, keys), ACTIVATIONS);
    if (count == 1 || last.parent >= 0)
        return;
    struct results alone =
        train(trial, heads, trial_batch(trial, &(struct segment){0, last.rows, 0, -1}, 1, 0),
              tensor_rows(qkv, last.first_row, last.rows), tensor_rows(dout, last.first_row, last.rows), 0);
    trial_same_bits(trial, alone.out, tensor_rows(all.out, last.first_row, last.rows));
    trial_same_bits(trial, alone.dqkv, tensor_rows(all.dqkv, last.first_row, last.rows));
}

static void check_long_sequences(struct trial *trial, struct head_shape heads)
{
    int rows = trial->large / 2;
    check_forest(trial, heads, (struct segment[]){{0, rows, 0, -1}, {rows, rows, 0, -1}}, 2, 0);
}

static void check_attention(struct trial *trial)
{
    /* A root, a branch from its middle, a branch from the end of that, two more of the root, and two more trees. */
    static const struct segment forest[] = {{0, 70, 0, -1},   {70, 35, 50, 0}, {105, 3, 85, 1}, {108, 2, 9, 0},
                                            {110, 40, 70, 0}, {150, 1, 0, -1}, {151, 45, 0, -1}};
    static const struct segment single = {0, 37, 0, -1}, tokens[] = {{0, 1, 0, -1}, {1, 2, 1, 0}};
    if (trial->large) {
        check_long_sequences(trial, large_heads(trial, 128));
        return;
    }
    check_forest(trial, awkward_heads, forest, COUNT_OF(forest), 3);
    check_forest(trial, (struct head_shape){7, 1, 2, 7}, tokens, COUNT_OF(tokens), 1);
    check_forest(trial, (struct head_shape){2, 1, 96, 2}, &single, 1, 0);
    check_forest(trial, (struct head_shape){1, 1, 202, 1}, &single, 1, 0);
}

/* The branch goes past the position at which a GPU first cuts the keys. */
static void check_attention_aligned(struct trial *trial)
{
    static const struct segment tree[] = {{0, 250, 0, -1}, {250, 50, 240, 0}};
    if (trial->large) {
        check_long_sequences(trial, large_heads(trial, 64));
        return;
    }
    check_forest(trial, (struct head_shape){1, 1, 64, 1}, tree, COUNT_OF(tree), 0);
    check_forest(trial, (struct head_shape){4, 2, 128, 2}, &(struct segment){0, 70, 0, -1}, 1, 0);
}

static void check_attention_wide(struct trial *trial)
{
    static const struct segment tree[] = {{0, 80, 0, -1}, {80, 20, 40, 0}};
    if (trial->large)
        check_long_sequences(trial, large_heads(trial, 256));
    else
        check_forest(trial, wide_heads, tree, COUNT_OF(tree), 0);
}

/* Pages of two layers, full of NaNs, for the second of which `layout` is set. Some of the list lie side by side. */
static void **make_pages(struct trial *trial, struct head_shape heads, int count, struct kv_layout *layout)
{
    size_t plane = kv_plane_size(trial->device->activations, heads.size);
    int rounded = ROUND_UP(count, 6);
    *layout = (struct kv_layout){(size_t)rounded * plane, 1};
    char *memory = trial_workspace(trial, 4 * (size_t)heads.keys * layout->plane_stride);
    void **pages = trial_host(trial, (size_t)count, sizeof *pages);
    for (int i = 0; i < count; i++)
        pages[i] = memory + (size_t)(i % 6 < 3 ? i + 3 : i / 6 * 6 + 5 - i % 6) * plane;
    return pages;
}

/* Sequences that are sampled, and whose rows lie end to end in `qkv`. */
struct sequences {
    struct head_shape heads;
    int count, length;
    struct tensor qkv;
    struct kv_layout layout;
    void **pages; /* [count][pages_each] */
    int pages_each;
};

static struct sequences make_sequences(struct trial *trial, struct head_shape heads, int count, int length)
{
    struct sequences s = {heads, count, length, random_qkv(trial, heads, count * length)};
    s.pages_each = CEIL_DIV(length, KV_PAGE);
    s.pages = make_pages(trial, heads, count * s.pages_each, &s.layout);
    return s;
}

/* Some positions of one of the sequences. */
struct step {
    int sequence, position, rows;
};

/* Puts the steps' keys and values in the pages, and returns their batch's attention. */
static struct attention store_steps(struct trial *trial, const struct sequences *s, const struct step *steps, int count,
                                    int padding)
{
    struct segment *segments = trial_host(trial, (size_t)count, sizeof *segments);
    for (int i = 0, row = 0; i < count; row += steps[i++].rows)
        segments[i] = (struct segment){row, steps[i].rows, steps[i].position, -1,
                                       .pages = s->pages + (ptrdiff_t)steps[i].sequence * s->pages_each};
    const struct batch_description *batch = trial_batch(trial, segments, count, padding);
    struct attention op =
        plain_attention(trial, s->heads, undefined_activations(trial, batch->rows, s->qkv.width), batch);
    op.cache = s->layout;
    op.angles = trial_tensor(trial, DTYPE_F32, batch->rows, 0);
    for (int i = 0; i < count; i++) {
        struct tensor given = tensor_rows(s->qkv, steps[i].sequence * s->length + steps[i].position, steps[i].rows);
        trial->device->copy(trial->device, tensor_rows(op.qkv, segments[i].first_row, 1).data, given.data,
                            tensor_extent(given));
    }
    trial->device->attention.prepare(trial->device, &op);
    return op;
}

static void compare_with_trainer(struct trial *trial, const struct sequences *s, const struct attention *trainer,
                                 const struct attention *sampler, const struct step *steps, int count)
{
    trial->device->attention.forward(trial->device, sampler);
    for (int i = 0, row = 0, heads = s->heads.queries; i < count; row += steps[i++].rows) {
        int first = steps[i].sequence * s->length + steps[i].position, rows = steps[i].rows;
        trial_same_bits(trial, tensor_rows(sampler->out, row, rows), tensor_rows(trainer->out, first, rows));
        trial_same_bits(trial, tensor_of_floats(sampler->logsumexps + (ptrdiff_t)row * heads, rows * heads),
                        tensor_of_floats(trainer->logsumexps + (ptrdiff_t)first * heads, rows * heads));
    }
}

/* All the sequences in one batch without pages. */
static struct attention run_trainer(struct trial *trial, const struct sequences *s)
{
    struct segment *segments = trial_host(trial, (size_t)s->count, sizeof *segments);
    for (int i = 0; i < s->count; i++)
        segments[i] = (struct segment){i * s->length, s->length, 0, -1};
    struct attention op = plain_attention(trial, s->heads, s->qkv, trial_batch(trial, segments, s->count, 0));
    trial->device->attention.forward(trial->device, &op);
    return op;
}

/* With so many empty segments, a GPU counts itself busy, and leaves all of a query's keys to one block. */
static int crowd(const struct trial *trial)
{
    return 3 * trial->device->threads + 32;
}

/* Pages that lie anywhere and are filled in any steps give the trainer's bits, in a small batch and in a large one. */
static void check_steps(struct trial *trial, struct head_shape heads, int length)
{
    static const int lengths[] = {1, 30, 1, 1, 40, 1, 177, 7, 1, 250, 4, 1, 1500};
    struct sequences s = make_sequences(trial, heads, 1, length);
    struct attention trainer = run_trainer(trial, &s);
    trial_keep(trial, trainer.out, ACTIVATIONS);
    struct step step = {0};
    for (size_t i = 0; step.position < length; i++, step.position += step.rows) {
        step.rows = MIN(lengths[i % COUNT_OF(lengths)], length - step.position);
        struct attention op = store_steps(trial, &s, &step, 1, (int)i % 2);
        compare_with_trainer(trial, &s, &trainer, &op, &step, 1);
        if (step.rows > 10 && !trial->large)
            continue;
        op = store_steps(trial, &s, &step, 1, crowd(trial));
        compare_with_trainer(trial, &s, &trainer, &op, &step, 1);
    }
}

static void check_pages(struct trial *trial)
{
    if (trial->large) {
        check_steps(trial, large_heads(trial, 128), trial->large * 3 / 4);
        check_steps(trial, (struct head_shape){8, 2, 256, 4}, trial->large * 3 / 4);
    } else {
        check_steps(trial, awkward_heads, 515);
        check_steps(trial, (struct head_shape){1, 1, 128, 1}, 260);
        check_steps(trial, (struct head_shape){1, 1, 256, 1}, 260);
    }
}

/* Prefill beside decoding, in a small batch and in a large one. Later positions are in the pages already, and must stay
 * hidden. */
static void check_pages_mixed(struct trial *trial)
{
    static const struct step whole[] = {{0, 0, 270}, {1, 0, 270}, {2, 0, 270}},
                             steps[] = {{0, 269, 1}, {1, 230, 35}, {2, 4, 1}};
    struct sequences s =
        make_sequences(trial, trial->large ? large_heads(trial, 128) : (struct head_shape){2, 1, 16, 2}, 3, 270);
    struct attention trainer = run_trainer(trial, &s);
    store_steps(trial, &s, whole, COUNT_OF(whole), 0);
    for (int crowded = 0; crowded < 2; crowded++) {
        struct attention op = store_steps(trial, &s, steps, COUNT_OF(steps), crowded ? crowd(trial) : 2);
        compare_with_trainer(trial, &s, &trainer, &op, steps, COUNT_OF(steps));
    }
}

/* The last step of `count` sequences. */
static void decode(struct trial *trial, struct head_shape heads, int count, int length)
{
    struct sequences s = make_sequences(trial, heads, count, length);
    struct step *steps = trial_host(trial, (size_t)count, sizeof *steps);
    for (int i = 0; i < count; i++) {
        store_steps(trial, &s, &(struct step){i, 0, length - 1}, 1, 0);
        steps[i] = (struct step){i, length - 1, 1};
    }
    struct attention op = store_steps(trial, &s, steps, count, 0);
    double bytes = 2.0 * count * length * op.k.width * (double)dtype_size(op.k.dtype);
    while (trial_repeats(trial, bytes))
        trial->device->attention.forward(trial->device, &op);
    trial_keep(trial, op.out, ACTIVATIONS);
}

static void check_pages_aligned(struct trial *trial)
{
    if (trial->large) {
        int keys = large_heads(trial, 128).keys; /* with one query each, which keeps the inputs small */
        decode(trial, (struct head_shape){keys, keys, 128, 1}, trial->large / 64, 512);
        return;
    }
    decode(trial, (struct head_shape){4, 1, 128, 4}, 1, 300);
    decode(trial, wide_heads, 1, 290);
    decode(trial, (struct head_shape){8, 2, 64, 4}, 3, 100);
}

/* The norms, RoPE and the gates, both ways. */
static void check_head_ops(struct trial *trial, struct head_shape heads, int rope_size, bool norms, bool gated)
{
    struct device *device = trial->device;
    int rows = trial->large ? trial->large : 13, queries = heads.queries * heads.size, keys = heads.keys * heads.size;
    struct attention op = {heads, trial_batch(trial, &(struct segment){0, rows, 0, -1}, 1, 0), .gated = gated};
    op.qkv = trial_activations(trial, rows, (gated ? 2 : 1) * queries + 2 * keys);
    op.query_norm = norms ? trial_random(trial, (size_t)heads.size) : NULL;
    op.key_norm = norms ? trial_random(trial, (size_t)heads.size) : NULL;
    op.epsilon = 0.1F;
    op.angles = trial_tensor(trial, DTYPE_F32, rows, rope_size);
    op.q = norms || gated ? undefined_activations(trial, rows, queries) : tensor_columns(op.qkv, 0, queries);
    op.k = norms || gated ? undefined_activations(trial, rows, keys) : attention_keys(&op, op.qkv);
    struct tensor dqkv = trial_activations(trial, rows, op.qkv.width);
    while (trial_repeats(trial, (norms ? 5.0 : 4.0) * (double)(tensor_bytes(op.q) + tensor_bytes(op.k)))) {
        device->attention.prepare(device, &op);
        device->attention.prepare_backward(device, &op, dqkv);
    }
    trial_keep(trial, op.q, ACTIVATIONS);
    trial_keep(trial, op.k, ACTIVATIONS);
    trial_keep(trial, dqkv, ACTIVATIONS);
    if (!gated)
        return;
    struct tensor dout = trial_activations(trial, rows, queries);
    op.out = trial_activations(trial, rows, queries);
    dqkv = trial_activations(trial, rows, op.qkv.width);
    device->attention.gate_backward(device, &op, dout, dqkv);
    device->attention.gate(device, &op, op.out);
    trial_keep(trial, op.out, ACTIVATIONS);
    trial_keep(trial, dout, ACTIVATIONS);
    trial_keep(trial, dqkv, ACTIVATIONS);
}

/* A key that is normalized and rotated on its way into a page has the bits of one that stays in the batch. */
static void check_prepared_pages(struct trial *trial)
{
    struct sequences s = make_sequences(trial, awkward_heads, 1, 35);
    struct attention ops[2];
    const float *weights = trial_random(trial, (size_t)s.heads.size);
    struct tensor angles = trial_tensor(trial, DTYPE_F32, s.length + 1, 6);
    for (int paged = 0; paged < 2; paged++) {
        struct segment segment = {0, s.length, 0, -1, .pages = paged ? s.pages : NULL};
        struct attention *op = &ops[paged];
        *op = plain_attention(trial, s.heads, padded_copy(trial, s.qkv, s.length + 1),
                              trial_batch(trial, &segment, 1, 1));
        op->cache = s.layout;
        op->query_norm = op->key_norm = weights;
        op->angles = angles;
        trial->device->attention.prepare(trial->device, op);
        trial->device->attention.forward(trial->device, op);
    }
    trial_keep(trial, tensor_rows(ops[1].out, 0, s.length), ACTIVATIONS);
    trial_same_bits(trial, tensor_rows(ops[0].out, 0, s.length), tensor_rows(ops[1].out, 0, s.length));
}

static void check_angles(struct trial *trial)
{
    static const float frequencies[] = {1, 0.1F, 0.01F};
    int32_t positions[40];
    for (int32_t row = 0; row < (int32_t)COUNT_OF(positions); row++)
        positions[row] = row * row * row * row % 65536 * 99;
    struct tensor angles = trial_tensor(trial, DTYPE_F32, COUNT_OF(positions), 2 * COUNT_OF(frequencies));
    trial->device->attention.rope_angles(trial->device,
                                         trial_list(trial, positions, COUNT_OF(positions), sizeof *positions),
                                         trial_copy(trial, frequencies, COUNT_OF(frequencies)), angles);
    trial_keep(trial, angles, FP32);
}

static void check_heads(struct trial *trial)
{
    if (trial->large) {
        check_head_ops(trial, large_heads(trial, 128), 128, true, false);
        return;
    }
    check_angles(trial);
    check_head_ops(trial, awkward_heads, 22, false, false);
    check_head_ops(trial, awkward_heads, 6, true, true);
    check_head_ops(trial, (struct head_shape){1, 1, 74, 1}, 20, false, true);
    check_head_ops(trial, wide_heads, 18, true, false);
    check_prepared_pages(trial);
}

static void check_heads_aligned(struct trial *trial)
{
    check_head_ops(trial, (struct head_shape){8, 2, 256, 4}, 64, true, true);
    if (trial->large)
        return;
    check_head_ops(trial, (struct head_shape){8, 2, 128, 4}, 128, true, false);
    check_head_ops(trial, (struct head_shape){8, 2, 64, 4}, 64, false, false);
}

const struct check attention_checks[] = {
    {"attention", "FLOP", check_attention},
    {"attention-aligned", "FLOP", check_attention_aligned},
    {"attention-wide-aligned", "FLOP", check_attention_wide},
    {"pages", NULL, check_pages},
    {"pages-mixed", NULL, check_pages_mixed},
    {"pages-aligned", "B", check_pages_aligned},
    {"rope", "B", check_heads},
    {"rope-aligned", "B", check_heads_aligned},
    {0},
};
