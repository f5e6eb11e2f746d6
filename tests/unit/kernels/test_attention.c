#include "tests/unit/kernels/tensors.h"

#include <math.h>

#define CONTEXT 200

struct example {
    struct attention op;
    size_t query_width, key_width;
    double *q, *k, *v;
};

static struct example *make_example(struct device *device, struct head_shape heads, const struct segment *segments,
                                    int count)
{
    struct example *e = unit_new(1, sizeof *e);
    size_t rows = (size_t)segments[count - 1].first_row + segments[count - 1].rows;
    e->query_width = (size_t)heads.queries * heads.size;
    e->key_width = (size_t)heads.keys * heads.size;
    e->op = (struct attention){
        .heads = heads,
        .segments = segments,
        .segment_count = count,
        .rows = (int)rows,
        .q = random_floats(rows * e->query_width),
        .k = random_floats(rows * e->key_width),
        .v = random_floats(rows * e->key_width),
        .out = random_floats(rows * e->query_width),
        .log_sums = random_floats(rows * heads.queries),
        .workspace = unit_new(device->attention_workspace(device, &heads, (int)rows, CONTEXT, true), 1),
    };
    e->q = as_doubles(e->op.q, rows * e->query_width);
    e->k = as_doubles(e->op.k, rows * e->key_width);
    e->v = as_doubles(e->op.v, rows * e->key_width);
    return e;
}

static void attend_once(const struct example *e, const struct segment *segment, int token, int head, double *out)
{
    const struct head_shape *heads = &e->op.heads;
    size_t size = heads->size, query = (segment->first_row + token) * e->query_width + head * size;
    double total = 0;
    for (int position = segment->position + token; position >= 0; position--) {
        while (position < segment->position)
            segment = &e->op.segments[segment->parent];
        size_t key = (segment->first_row + position - segment->position) * e->key_width +
                     (heads->group_offset + head) / heads->group * size;
        double score = 0;
        for (size_t i = 0; i < size; i++)
            score += e->q[query + i] * e->k[key + i];
        double weight = exp(score / sqrt(heads->size));
        total += weight;
        for (size_t i = 0; i < size; i++)
            out[query + i] += weight * e->v[key + i];
    }
    for (size_t i = 0; i < size; i++)
        out[query + i] /= total;
}

static void attend(const void *context, double *out)
{
    const struct example *e = context;
    for (const struct segment *segment = e->op.segments; segment < e->op.segments + e->op.segment_count; segment++)
        for (int token = 0; token < segment->rows; token++)
            for (int head = 0; head < e->op.heads.queries; head++)
                attend_once(e, segment, token, head, out);
}

/* The second starts inside a group, as a rank's slice may. */
static const struct head_shape shapes[] = {{2, 1, 16, 2, 0}, {3, 2, 22, 3, 2}};

static void check_forest(struct device *device)
{
    /* A root, a branch from its middle, a branch of that, and a second tree of one token. */
    static const struct segment forest[] = {{0, 140, 0, -1}, {140, 51, 100, 0}, {191, 3, 151, 1}, {194, 1, 0, -1}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct example *e = make_example(device, shapes[i], forest, COUNT_OF(forest));
        size_t queries = e->op.rows * e->query_width, keys = e->op.rows * e->key_width;
        struct formula formula = {attend, e, queries};
        device->attention(device, &e->op);
        assert_close(e->op.out, formula_value(&formula), queries);

        float *dout = random_floats(queries), *dq = random_floats(queries), *dk = random_floats(keys),
              *dv = random_floats(keys);
        device->attention_backward(device, &e->op, dout, dq, dk, dv);
        assert_gradient(&formula, dout, e->q, dq, queries);
        assert_gradient(&formula, dout, e->k, dk, keys);
        assert_gradient(&formula, dout, e->v, dv, keys);
    }
}

TEST(attention_over_a_forest_and_its_gradients_follow_the_formula)
{
    on_every_device(check_forest);
}

static void check_pages(struct device *device)
{
    static const int pages[] = {7, 2, 3, 4, 0, 8, 5};
    struct example *e = make_example(device, shapes[1], &(struct segment){0, CONTEXT, 0, -1}, 1);
    device->attention(device, &e->op);

    struct kv_cache cache = {.layers = 2, .heads = e->op.heads.keys, .head_size = e->op.heads.size, .pages = 9};
    cache.data = random_floats(cache.pages * device->kv_page_size(&cache) / sizeof(float));
    struct attention op = e->op;
    op.cache = &cache;
    op.layer = 1;
    op.out = random_floats(CONTEXT * e->query_width);
    for (struct segment part = {.parent = -1, .pages = pages}; part.position < CONTEXT; part.position += part.rows) {
        int wanted = unit_between(0, 1) ? 1 : unit_between(2, 70);
        op.rows = part.rows = MIN(wanted, CONTEXT - part.position);
        op.segments = &part;
        op.q = e->op.q + part.position * e->query_width;
        op.k = e->op.k + part.position * e->key_width;
        op.v = e->op.v + part.position * e->key_width;
        device->attention(device, &op);
        assert_memory_equal(op.out, e->op.out + part.position * e->query_width,
                            part.rows * e->query_width * sizeof(float));
    }
}

TEST(scattered_pages_filled_in_any_steps_give_the_bits_of_one_pass)
{
    on_every_device(check_pages);
}

SUITE(attention, CASE(attention_over_a_forest_and_its_gradients_follow_the_formula),
      CASE(scattered_pages_filled_in_any_steps_give_the_bits_of_one_pass))
