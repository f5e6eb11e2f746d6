/* Checks of attention through the paged KV cache, which must give a sampler the trainer's bits. */
#include "launcher/selftest/checks/attention.h"

/* Sequences that are sampled. Their rows lie end to end in `qkv`. */
struct sequences {
    struct test_layer layer;
    int count, length;
    struct tensor qkv;
    struct kv_layout layout;
    void **pages; /* [count][pages_each] */
    int pages_each;
};

/* The pages are full of NaNs, and have two layers, of which the second is used. Only some lie side by side. */
static struct sequences make_sequences(struct harness *h, struct test_layer layer, int count, int length)
{
    struct sequences s = {layer, count, length, attention_qkv(h, layer, count * length)};
    s.pages_each = CEIL_DIV(length, KV_PAGE);
    size_t plane = kv_plane_size(s.qkv.dtype, layer.heads.size), pages = (size_t)count * s.pages_each;
    s.layout = (struct kv_layout){ROUND_UP(pages, 6) * plane, 2 * layer.heads.keys};
    char *memory = harness_nans(h, 4 * (size_t)layer.heads.keys * s.layout.plane_stride);
    s.pages = harness_host(h, pages, sizeof *s.pages);
    for (size_t i = 0; i < pages; i++) /* every six pages lie in the order 3, 4, 5, 2, 1, 0 */
        s.pages[i] = memory + (i % 6 < 3 ? i + 3 : i / 6 * 6 + 5 - i % 6) * plane;
    return s;
}

/* Consecutive positions of one of the sequences. */
struct step {
    int sequence, position, rows;
};

/* Returns a step's page table. As in a sampler, it lacks the pages that lie before the window of the step's first row.
 */
static void **page_table(struct harness *h, const struct sequences *s, struct step step)
{
    void **pages = harness_host(h, (size_t)s->pages_each, sizeof *pages);
    for (int i = window_start(s->layer.window, step.position) / KV_PAGE; i < s->pages_each; i++)
        pages[i] = s->pages[step.sequence * s->pages_each + i];
    return pages;
}

/* Puts the steps' keys and values in the pages, and returns their batch's attention. */
static struct attention store_steps(struct harness *h, const struct sequences *s, const struct step *steps, int count,
                                    int padding)
{
    struct segment *segments = harness_host(h, (size_t)count, sizeof *segments);
    for (int i = 0, row = 0; i < count; row += steps[i++].rows)
        segments[i] = (struct segment){row, steps[i].rows, steps[i].position, -1, .pages = page_table(h, s, steps[i])};
    struct forest forest = {segments, count, padding};
    struct tensor qkv = harness_blank(h, s->qkv.dtype, forest_rows(forest) + padding, s->qkv.width);
    for (int i = 0; i < count; i++) {
        struct tensor given = tensor_rows(s->qkv, steps[i].sequence * s->length + steps[i].position, steps[i].rows);
        h->device->copy(h->device, tensor_rows(qkv, segments[i].first_row, 1).data, given.data, tensor_extent(given));
    }
    struct attention op = attention_make(h, s->layer, qkv, forest);
    op.cache = s->layout;
    h->device->attention.prepare(h->device, &op);
    return op;
}

/* Runs all the sequences in one batch without pages. A layer that has RoPE must not prepare in place. */
static struct attention run_trainer(struct harness *h, const struct sequences *s)
{
    struct segment *segments = harness_host(h, (size_t)s->count, sizeof *segments);
    for (int i = 0; i < s->count; i++)
        segments[i] = (struct segment){i * s->length, s->length, 0, -1};
    struct attention op = attention_make(h, s->layer, s->qkv, (struct forest){segments, s->count});
    if (s->layer.rope_size > 0)
        h->device->attention.prepare(h->device, &op);
    h->device->attention.forward(h->device, &op);
    return op;
}

/* Runs the steps in one paged batch, in which they must get the trainer's bits. */
static void compare_steps(struct harness *h, const struct sequences *s, const struct attention *trainer,
                          const struct step *steps, int count, int padding)
{
    struct attention op = store_steps(h, s, steps, count, padding);
    h->device->attention.forward(h->device, &op);
    for (int i = 0, row = 0, heads = op.heads.queries; i < count; row += steps[i++].rows) {
        int first = steps[i].sequence * s->length + steps[i].position, rows = steps[i].rows;
        harness_same_bits(h, tensor_rows(op.out, row, rows), tensor_rows(trainer->out, first, rows));
        harness_same_bits(h, tensor_of_floats(op.logsumexps + (ptrdiff_t)row * heads, rows * heads),
                          tensor_of_floats(trainer->logsumexps + (ptrdiff_t)first * heads, rows * heads));
    }
}

/* With so many empty segments, a GPU counts itself busy, and leaves all of a query's keys to one block. */
static int busy_padding(const struct harness *h)
{
    return 3 * h->device->threads + 32;
}

/* Pages that lie anywhere and are filled in any steps give the trainer's bits, in a small batch and in a large one. */
static void run_steps(struct harness *h, struct test_layer layer, int length)
{
    static const int lengths[] = {1, 30, 1, 1, 40, 1, 177, 7, 1, 250, 4, 1, 1500};
    struct sequences s = make_sequences(h, layer, 1, length);
    struct attention trainer = run_trainer(h, &s);
    harness_record(h, trainer.out, ACTIVATIONS);
    struct step step = {0};
    for (size_t i = 0; step.position < length; i++, step.position += step.rows) {
        step.rows = MIN(lengths[i % COUNT_OF(lengths)], length - step.position);
        compare_steps(h, &s, &trainer, &step, 1, (int)i % 2);
        if (step.rows <= 10 || h->large)
            compare_steps(h, &s, &trainer, &step, 1, busy_padding(h));
    }
}

static void check_pages(struct harness *h)
{
    if (h->large) {
        run_steps(h, (struct test_layer){attention_large_heads(h, 128)}, h->large * 3 / 4);
        run_steps(h, (struct test_layer){{8, 2, 256, 4}}, h->large * 3 / 4);
        return;
    }
    run_steps(h, (struct test_layer){awkward_heads}, 515);
    run_steps(h, (struct test_layer){{1, 1, 128, 1}}, 260);
    run_steps(h, (struct test_layer){{1, 1, 256, 1}}, 260);
}

/* A GPU splits the keys of the longer window, whose start then passes from the first split into the second. */
static void check_pages_masks(struct harness *h)
{
    const struct head_shape one_head = {1, 1, 8, 1};
    run_steps(h, attention_masked_layer(h, awkward_heads, 33, false), 260);
    run_steps(h, attention_masked_layer(h, one_head, 258, false), 540);
    run_steps(h, attention_masked_layer(h, (struct head_shape){2, 1, 8, 2}, 0, true), 300);
}

/* Prefill runs beside decoding, in a small batch and in a large one. Later positions are in the pages already, and
 * must stay hidden. */
static void check_pages_mixed(struct harness *h)
{
    static const struct step whole[] = {{0, 0, 270}, {1, 0, 270}, {2, 0, 270}},
                             steps[] = {{0, 269, 1}, {1, 230, 35}, {2, 4, 1}};
    struct test_layer layer = {h->large ? attention_large_heads(h, 128) : (struct head_shape){2, 1, 16, 2}};
    struct sequences s = make_sequences(h, layer, 3, 270);
    struct attention trainer = run_trainer(h, &s);
    store_steps(h, &s, whole, COUNT_OF(whole), 0);
    compare_steps(h, &s, &trainer, steps, COUNT_OF(steps), 2);
    compare_steps(h, &s, &trainer, steps, COUNT_OF(steps), busy_padding(h));
}

/* Runs the last step of `count` sequences. */
static void run_decoding(struct harness *h, struct head_shape heads, int count, int length)
{
    struct sequences s = make_sequences(h, (struct test_layer){heads}, count, length);
    struct step *steps = harness_host(h, (size_t)count, sizeof *steps);
    for (int i = 0; i < count; i++) {
        store_steps(h, &s, &(struct step){i, 0, length - 1}, 1, 0);
        steps[i] = (struct step){i, length - 1, 1};
    }
    struct attention op = store_steps(h, &s, steps, count, 0);
    while (harness_repeat(h, 2.0 * count * length * op.k.width * (double)dtype_size(op.k.dtype)))
        h->device->attention.forward(h->device, &op);
    harness_record(h, op.out, ACTIVATIONS);
}

static void check_pages_aligned(struct harness *h)
{
    if (h->large) {
        int keys = attention_large_heads(h, 128).keys; /* with one query each, which keeps the inputs small */
        run_decoding(h, (struct head_shape){keys, keys, 128, 1}, h->large / 64, 512);
        return;
    }
    run_decoding(h, (struct head_shape){4, 1, 128, 4}, 1, 300);
    run_decoding(h, wide_heads, 1, 290);
    run_decoding(h, (struct head_shape){8, 2, 64, 4}, 3, 100);
}

/* A layer with norms, RoPE and gates is sampled in random steps, without the logsumexps that only training needs. */
static void check_pages_edges(struct harness *h)
{
    struct sequences s = make_sequences(h, attention_layer(h, awkward_heads, 6, true, true), 2, 200);
    struct attention trainer = run_trainer(h, &s);
    for (int sequence = 0; sequence < s.count; sequence++) {
        for (struct step step = {sequence}; step.position < s.length; step.position += step.rows) {
            int wanted = (int)(71 * harness_random(h));
            step.rows = MIN(MAX(wanted, 1), s.length - step.position);
            struct attention op = store_steps(h, &s, &step, 1, harness_random(h) > 0);
            op.logsumexps = NULL;
            h->device->attention.forward(h->device, &op);
            harness_same_bits(h, tensor_rows(op.out, 0, step.rows),
                              tensor_rows(trainer.out, sequence * s.length + step.position, step.rows));
        }
    }
}

void pages_compare_prepared_keys(struct harness *h)
{
    struct sequences s = make_sequences(h, (struct test_layer){awkward_heads}, 1, 35);
    const float *weights = harness_floats(h, (size_t)awkward_heads.size);
    struct tensor angles = harness_tensor(h, DTYPE_F32, s.length + 1, 6), outs[2];
    for (int paged = 0; paged < 2; paged++) {
        struct segment segment = {0, s.length, 0, -1, .pages = paged ? s.pages : NULL};
        struct attention op = attention_make(h, s.layer, harness_copy(h, s.qkv, 1), (struct forest){&segment, 1, 1});
        op.cache = s.layout;
        op.query_norm = op.key_norm = weights;
        op.angles = angles;
        h->device->attention.prepare(h->device, &op);
        h->device->attention.forward(h->device, &op);
        outs[paged] = tensor_rows(op.out, 0, s.length);
    }
    harness_record(h, outs[1], ACTIVATIONS);
    harness_same_bits(h, outs[0], outs[1]);
}

const struct check page_checks[] = {
    {"pages", check_pages, ALL_SHAPES},
    {"pages-mixed", check_pages_mixed, ALL_SHAPES},
    {"pages-masks", check_pages_masks},
    {"pages-aligned", check_pages_aligned, ALL_SHAPES, "B"},
    {"pages-edges", check_pages_edges, UNIT_TESTS_ONLY},
    {0},
};
