#include "tests/unit/kernels/tensors.h"

#include <math.h>
#include <string.h>

#define ROWS ((size_t)9)
#define EXPERTS ((size_t)19)
#define CHOSEN ((size_t)4)
#define WIDTH ((size_t)21)

struct example {
    struct batch_description batch;
    struct routing routing;
    double *logits;
    int permuted_rows;
    size_t rows[ROWS * CHOSEN], experts[ROWS * CHOSEN]; /* of each place */
};

static bool is_chosen(const double *logits, size_t expert)
{
    size_t better = 0;
    for (size_t other = 0; other < EXPERTS; other++)
        better += logits[other] > logits[expert];
    return better < CHOSEN;
}

/* Routes random rows, of which only some choose the experts that are held here. */
static struct example *make_example(struct device *device, bool normalizes)
{
    struct example *e = unit_new(1, sizeof *e);
    e->batch = (struct batch_description){.rows = ROWS, .row_segments = unit_new(ROWS, sizeof(int32_t))};
    e->routing = (struct routing){
        .batch = &e->batch,
        .experts = EXPERTS,
        .top_k = CHOSEN,
        .first = 5,
        .count = 8,
        .normalizes = normalizes,
        .scores = random_tensor(ROWS, EXPERTS),
        .top_experts = unit_new(ROWS * CHOSEN, sizeof(int)),
        .permuted_rows = unit_new(ROWS * CHOSEN, sizeof(int)),
        .starts = unit_new(8 + 1, sizeof(int)),
        .sources = unit_new(ROWS * CHOSEN, sizeof(int)),
        .weights = random_floats(ROWS * CHOSEN),
    };
    e->logits = as_doubles(e->routing.scores.data, ROWS * EXPERTS);
    for (int expert = e->routing.first; expert < e->routing.first + e->routing.count; expert++) {
        for (size_t row = 0; row < ROWS; row++) {
            if (is_chosen(e->logits + row * EXPERTS, expert)) {
                e->rows[e->permuted_rows] = row;
                e->experts[e->permuted_rows++] = expert;
            }
        }
    }
    assert_in_range(e->permuted_rows, ROWS, ROWS * CHOSEN - 1);
    device->linear.route(device, &e->routing);
    return e;
}

static void weigh(const void *context, double *weights)
{
    const struct example *e = context;
    for (int permuted_row = 0; permuted_row < e->permuted_rows; permuted_row++) {
        const double *logits = e->logits + e->rows[permuted_row] * EXPERTS;
        double sum = 0;
        for (size_t expert = 0; expert < EXPERTS; expert++)
            sum += !e->routing.normalizes || is_chosen(logits, expert) ? exp(logits[expert]) : 0;
        weights[permuted_row] = exp(logits[e->experts[permuted_row]]) / sum;
    }
}

static void check_weights(struct device *device)
{
    for (int normalizes = 0; normalizes < 2; normalizes++) {
        struct example *e = make_example(device, normalizes);
        struct formula formula = {weigh, e, e->permuted_rows};
        assert_close(e->routing.weights, formula_value(&formula), e->permuted_rows);

        float *dweights = random_floats(e->permuted_rows);
        struct tensor dlogits = random_tensor(ROWS, EXPERTS);
        device->linear.route_backward(device, &e->routing, dweights, dlogits);
        assert_gradient(&formula, dweights, e->logits, dlogits.data, ROWS * EXPERTS);
    }
}

TEST(the_weights_of_chosen_experts_and_their_gradient_follow_the_formula)
{
    on_every_device(check_weights);
}

/* A square projection through the experts, from the batch's rows to their places, or back if it combines. */
struct projection {
    const struct example *routed;
    struct linear op;
    double *weights, *x, *a, *b;
};

static void project(const void *context, double *y)
{
    const struct projection *p = context;
    const struct example *e = p->routed;
    bool combines = p->op.combines;
    memset(y, 0, (combines ? ROWS : (size_t)e->permuted_rows) * WIDTH * sizeof *y);
    for (size_t permuted_row = 0; permuted_row < (size_t)e->permuted_rows; permuted_row++) {
        size_t expert = e->experts[permuted_row] - e->routing.first;
        const double *x = p->x + (combines ? permuted_row : e->rows[permuted_row]) * WIDTH;
        const double *a = p->a + (combines ? expert * WIDTH : 0), *b = p->b + (combines ? 0 : expert * WIDTH);
        double *out = y + (combines ? e->rows[permuted_row] : permuted_row) * WIDTH;
        for (size_t i = 0; i < WIDTH; i++)
            out[i] += dot(x, p->weights + (expert * WIDTH + i) * WIDTH, WIDTH) + 0.5 * dot(x, a, WIDTH) * b[i];
    }
}

/* Of LoRA rank 1. The factor on the side of the batch's rows is shared, and uses only the first expert's room. */
static struct factor make_factor(const struct routing *routing, bool shared, double **plain)
{
    size_t count = routing->count * WIDTH;
    struct factor factor = {random_floats(count), unit_new(count, sizeof(float)), WIDTH, shared ? 0 : WIDTH};
    *plain = as_doubles(factor.values, count);
    return factor;
}

static void check_projection(struct device *device, bool combines)
{
    struct example *e = make_example(device, true);
    struct projection p = {e};
    size_t permuted_rows = routing_permuted_rows(&e->routing), factors = e->routing.count * WIDTH;
    struct lora lora = {make_factor(&e->routing, !combines, &p.a), make_factor(&e->routing, combines, &p.b)};
    p.op = (struct linear){
        .parts = {{random_weight(device, (struct matrix){NULL, DTYPE_BF16, WIDTH, WIDTH}, 8, &p.weights)}},
        .part_count = 1,
        .spans = {&(struct lora_span){0, ROWS, 1, 0.5F, &lora}, 1, ROW_ALIGNMENT},
        .x = random_tensor(combines ? permuted_rows : ROWS, WIDTH),
        .y = random_tensor(combines ? ROWS : permuted_rows, WIDTH),
        .intermediate = random_tensor(permuted_rows, ROW_ALIGNMENT),
        .routing = &e->routing,
        .combines = combines,
    };
    p.op.workspace = unit_new(device->linear.workspace(device, &p.op, true), 1);
    p.x = as_doubles(p.op.x.data, p.op.x.rows * WIDTH);
    struct formula formula = {project, &p, (combines ? ROWS : (size_t)e->permuted_rows) * WIDTH};
    device->linear.forward(device, &p.op);
    assert_close(p.op.y.data, formula_value(&formula), formula.outputs);

    struct linear_gradients d = {random_tensor(p.op.y.rows, WIDTH), random_tensor(permuted_rows, ROW_ALIGNMENT),
                                 random_tensor(p.op.x.rows, WIDTH)};
    device->linear.backward(device, &p.op, &d);
    device->linear.lora_gradients(device, &p.op, &d);
    assert_gradient(&formula, d.y.data, p.x, d.x.data, (combines ? (size_t)e->permuted_rows : ROWS) * WIDTH);
    assert_gradient(&formula, d.y.data, p.a, lora.a.gradient, factors);
    assert_gradient(&formula, d.y.data, p.b, lora.b.gradient, factors);
}

static void check_projections(struct device *device)
{
    check_projection(device, false);
    check_projection(device, true);
}

TEST(rows_go_through_their_experts_and_come_back_as_the_formula_says)
{
    on_every_device(check_projections);
}

SUITE(routing, CASE(the_weights_of_chosen_experts_and_their_gradient_follow_the_formula),
      CASE(rows_go_through_their_experts_and_come_back_as_the_formula_says))
