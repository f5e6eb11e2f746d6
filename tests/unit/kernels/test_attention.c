#include "tests/unit/kernels/tensors.h"

#include <math.h>

#define CONTEXT 200

static size_t items(struct tensor tensor)
{
    return (size_t)tensor.rows * tensor.width;
}

/* With a padding segment and a padding row if `padded`. */
static struct batch_description *describe(const struct segment *segments, int count, bool padded)
{
    int end = segments[count - 1].first_row + segments[count - 1].rows;
    struct batch_description *batch = unit_new(1, sizeof *batch);
    struct segment *listed = unit_new(count + padded, sizeof *listed);
    int32_t *positions = unit_new(end + padded, sizeof *positions), *owners = unit_new(end + padded, sizeof *owners);
    *batch = (struct batch_description){end + padded, count + padded,           NULL, positions, owners,
                                        listed,       segments[0].pages != NULL};
    for (int i = 0; i < count; i++) {
        listed[i] = segments[i];
        for (int parent = segments[i].parent; parent >= 0; parent = segments[parent].parent)
            listed[parent].descendants++;
        for (int row = 0; row < segments[i].rows; row++) {
            positions[segments[i].first_row + row] = segments[i].position + row;
            owners[segments[i].first_row + row] = i;
        }
        batch->max_segment_rows = MAX(batch->max_segment_rows, segments[i].rows);
        batch->max_context = MAX(batch->max_context, segments[i].position + segments[i].rows);
    }
    if (padded) {
        listed[count] = (struct segment){end, .parent = -1};
        owners[end] = -1;
    }
    return batch;
}

struct variant {
    struct head_shape heads;
    int rope_size;
    bool norms, gated;
};

/* The second starts inside a group, as a rank's slice may. */
static const struct variant variants[] = {{{2, 1, 16, 2, 0}, 16},
                                          {{3, 2, 22, 3, 2}, 6, true, true},
                                          {{1, 1, 38, 1, 0}, 38, true},
                                          {{2, 2, 2, 1, 0}, 2, false, true}};

struct example {
    struct attention op;
    int rows;           /* without padding */
    float *frequencies; /* [rope size / 2] */
    double *qkv;        /* as projected */
};

static void set_batch(struct device *device, struct attention *op, const struct batch_description *batch,
                      const float *frequencies)
{
    op->batch = batch;
    op->workspace = unit_new(device->attention.workspace(device, &op->heads, batch, !batch->paged), 1);
    op->angles = random_tensor(batch->rows, op->angles.width);
    device->attention.rope_angles(device, batch->positions, frequencies, op->angles);
}

/* Without norms or gates, q and k are prepared in place. */
static struct example make_example(struct device *device, const struct variant *variant,
                                   const struct batch_description *batch, int rows)
{
    int size = variant->heads.size, queries = variant->heads.queries * size, keys = variant->heads.keys * size;
    bool in_place = !variant->norms && !variant->gated;
    struct attention op = {
        .heads = variant->heads,
        .qkv = random_tensor(batch->rows, (1 + variant->gated) * queries + 2 * keys),
        .gated = variant->gated,
        .query_norm = variant->norms ? random_floats(size) : NULL,
        .key_norm = variant->norms ? random_floats(size) : NULL,
        .epsilon = 0.5F,
        .angles = {.width = variant->rope_size},
        .out = random_tensor(batch->rows, queries),
        .logsumexps = random_floats((size_t)batch->rows * variant->heads.queries),
    };
    op.q = in_place ? tensor_columns(op.qkv, 0, queries) : random_tensor(batch->rows, queries);
    op.k = in_place ? attention_keys(&op, op.qkv) : random_tensor(batch->rows, keys);
    float *frequencies = random_floats(variant->rope_size / 2);
    set_batch(device, &op, batch, frequencies);
    for (size_t i = (size_t)rows * op.qkv.width; i < items(op.qkv); i++)
        ((float *)op.qkv.data)[i] = NAN;
    return (struct example){op, rows, frequencies, as_doubles(op.qkv.data, (size_t)rows * op.qkv.width)};
}

/* One head after its norm and RoPE. The angle is an fp32 product, as it was in the models' training. */
static void prepare_head(const struct example *e, int row, const double *x, const float *weight, double *out)
{
    int size = e->op.heads.size, half = e->op.angles.width / 2;
    double squares = 0;
    for (int i = 0; i < size; i++)
        squares += x[i] * x[i];
    for (int i = 0; i < size; i++)
        out[i] = weight ? weight[i] * x[i] / sqrt(squares / size + e->op.epsilon) : x[i];
    for (int i = 0; i < half; i++) {
        double angle = (float)e->op.batch->positions[row] * e->frequencies[i], first = out[i], second = out[half + i];
        out[i] = first * cos(angle) - second * sin(angle);
        out[half + i] = second * cos(angle) + first * sin(angle);
    }
}

/* Like qkv, with the queries and the keys prepared. */
static double *prepared(const struct example *e)
{
    const struct attention *op = &e->op;
    size_t width = op->qkv.width, pitch = attention_query_pitch(op);
    double *out = memcpy(unit_new(e->rows * width, sizeof *out), e->qkv, e->rows * width * sizeof *out);
    for (int row = 0; row < e->rows; row++) {
        size_t at = row * width;
        for (int head = 0; head < op->heads.queries; head++, at += pitch)
            prepare_head(e, row, e->qkv + at, op->query_norm, out + at);
        for (int head = 0; head < op->heads.keys; head++, at += op->heads.size)
            prepare_head(e, row, e->qkv + at, op->key_norm, out + at);
    }
    return out;
}

static void attend_once(const struct attention *op, const double *qkv, int row, int head, double *out)
{
    const struct head_shape *heads = &op->heads;
    const struct segment *segment = &op->batch->segments[op->batch->row_segments[row]];
    size_t size = heads->size, width = op->qkv.width, pitch = attention_query_pitch(op);
    const double *query = qkv + row * width + head * pitch;
    double total = 0;
    for (int position = op->batch->positions[row]; position >= 0; position--) {
        while (position < segment->position)
            segment = &op->batch->segments[segment->parent];
        const double *key = qkv + (segment->first_row + position - segment->position) * width + heads->queries * pitch +
                            (heads->group_offset + head) / heads->group * size;
        double score = 0;
        for (size_t i = 0; i < size; i++)
            score += query[i] * key[i];
        double weight = exp(score / sqrt(heads->size));
        total += weight;
        for (size_t i = 0; i < size; i++)
            out[i] += weight * key[heads->keys * size + i];
    }
    for (size_t i = 0; i < size; i++)
        out[i] *= (op->gated ? logistic(query[size + i]) : 1) / total;
}

static void attend(const void *context, double *out)
{
    const struct example *e = context;
    const double *qkv = prepared(e);
    for (int row = 0; row < e->rows; row++)
        for (int head = 0; head < e->op.heads.queries; head++, out += e->op.heads.size)
            attend_once(&e->op, qkv, row, head, out);
}

/* Checks the gradient of some columns of qkv on its own, so that larger ones cannot hide its error. */
struct columns {
    struct example *example;
    struct tensor gradient;
    int first;
    double *values;
};

static void attend_with_columns(const void *context, double *out)
{
    const struct columns *c = context;
    for (size_t row = 0, width = c->gradient.width; row < (size_t)c->gradient.rows; row++)
        memcpy(c->example->qkv + row * c->example->op.qkv.width + c->first, c->values + row * width,
               width * sizeof *out);
    attend(c->example, out);
}

static void check_columns(struct example e, const float *dout, struct tensor dqkv, int first, int width)
{
    size_t count = (size_t)e.rows * dqkv.width;
    e.qkv = memcpy(unit_new(count, sizeof *e.qkv), e.qkv, count * sizeof *e.qkv);
    struct columns c = {&e, random_tensor(e.rows, width), first, unit_new((size_t)e.rows * width, sizeof(double))};
    for (size_t row = 0; row < (size_t)e.rows; row++) {
        memcpy(tensor_floats(c.gradient, row), tensor_floats(dqkv, row) + first, width * sizeof(float));
        memcpy(c.values + row * width, e.qkv + row * dqkv.width + first, width * sizeof(double));
    }
    struct formula formula = {attend_with_columns, &c, (size_t)e.rows * e.op.out.width};
    assert_gradient(&formula, dout, c.values, c.gradient.data, items(c.gradient));
}

static void check_forest(struct device *device)
{
    /* A root, a branch from its middle, a branch of that, and a second tree of one token. */
    static const struct segment forest[] = {{0, 140, 0, -1}, {140, 51, 100, 0}, {191, 3, 151, 1}, {194, 1, 0, -1}};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        struct example e = make_example(device, &variants[i], describe(forest, COUNT_OF(forest), i % 2), 195);
        const struct attention *op = &e.op;
        struct tensor gated = op->gated ? random_tensor(op->out.rows, op->out.width) : op->out;
        struct formula formula = {attend, &e, (size_t)e.rows * gated.width};
        device->attention.prepare(device, op);
        device->attention.forward(device, op);
        if (op->gated)
            device->attention.gate(device, op, gated);
        assert_close(gated.data, formula_value(&formula), formula.outputs);

        struct tensor dout = random_tensor(gated.rows, gated.width), dqkv = random_tensor(gated.rows, op->qkv.width);
        const float *given = memcpy(random_floats(items(dout)), dout.data, items(dout) * sizeof(float));
        if (op->gated)
            device->attention.gate_backward(device, op, dout, dqkv);
        device->attention.backward(device, op, dout, dqkv);
        device->attention.prepare_backward(device, op, dqkv);
        int keys = op->k.width, queries = dqkv.width - 2 * keys;
        check_columns(e, given, dqkv, 0, queries);
        check_columns(e, given, dqkv, queries, keys);
        check_columns(e, given, dqkv, queries + keys, keys);
    }
}

TEST(attention_with_norms_rope_and_gates_over_a_forest_and_its_gradients_follow_the_formula)
{
    on_every_device(check_forest);
}

static void check_rope(struct device *device)
{
    static const int sizes[] = {2, 16, 38, 512};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct variant variant = {{1, 1, sizes[i], 1, 0}, sizes[i]};
        struct example e = make_example(device, &variant, describe(&(struct segment){0, 5, 0, -1}, 1, false), 5);
        device->attention.prepare(device, &e.op);
        assert_close(e.op.qkv.data, prepared(&e), items(e.op.qkv));
        device->attention.prepare_backward(device, &e.op, e.op.qkv);
        assert_close(e.op.qkv.data, e.qkv, items(e.op.qkv));
    }
}

TEST(rope_rotates_pairs_and_rotates_them_back)
{
    on_every_device(check_rope);
}

static void check_pages(struct device *device)
{
    static const size_t order[] = {7, 2, 3, 4, 0, 8, 5}, page_count = 9;
    const struct segment whole = {0, CONTEXT, 0, -1};
    struct example e = make_example(device, &variants[1], describe(&whole, 1, true), CONTEXT);
    device->attention.prepare(device, &e.op);
    device->attention.forward(device, &e.op);

    struct attention op = e.op;
    size_t plane = kv_plane_size(DTYPE_F32, op.heads.size), size = (size_t)4 * op.heads.keys * page_count * plane;
    char *memory = memset(unit_new(size, 1), 0xff, size);
    void *pages[COUNT_OF(order)];
    for (size_t i = 0; i < COUNT_OF(order); i++)
        pages[i] = memory + order[i] * plane;
    op.cache = (struct kv_layout){page_count * plane, 1};
    op.out = random_tensor(CONTEXT + 1, op.out.width);
    op.logsumexps = NULL;
    for (struct segment part = {.parent = -1, .pages = pages}; part.position < CONTEXT; part.position += part.rows) {
        int wanted = unit_between(0, 1) ? 1 : unit_between(2, 70);
        part.rows = MIN(wanted, CONTEXT - part.position);
        set_batch(device, &op, describe(&part, 1, unit_between(0, 1)), e.frequencies);
        op.qkv = tensor_rows(e.op.qkv, part.position, op.batch->rows);
        device->attention.prepare(device, &op);
        device->attention.forward(device, &op);
        assert_memory_equal(op.out.data, tensor_floats(e.op.out, part.position),
                            tensor_bytes(tensor_rows(op.out, 0, part.rows)));
    }
}

TEST(scattered_pages_filled_in_any_steps_give_the_bits_of_one_pass)
{
    on_every_device(check_pages);
}

SUITE(attention, CASE(attention_with_norms_rope_and_gates_over_a_forest_and_its_gradients_follow_the_formula),
      CASE(rope_rotates_pairs_and_rotates_them_back),
      CASE(scattered_pages_filled_in_any_steps_give_the_bits_of_one_pass))
