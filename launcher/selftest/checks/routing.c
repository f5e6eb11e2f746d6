/* Checks of routing: the choice of experts, their weights, and the gradient of the router's logits. */
#include "launcher/selftest/checks/routing.h"

struct routing *routing_make(struct harness *h, struct routing shape, struct tensor logits, int padding)
{
    struct routing *routing = memcpy(harness_host(h, 1, sizeof shape), &shape, sizeof shape);
    routing->batch = harness_batch(h, (struct forest){&(struct segment){0, logits.rows, 0, -1}, 1, padding});
    size_t choices = (size_t)routing->batch->rows * shape.top_k, permuted_rows = routing_max_permuted_rows(routing);
    routing->scores = harness_copy(h, logits, padding);
    routing->top_experts = harness_nans(h, choices * sizeof(int));
    /* The bytes of a NaN read as -1, which `route` must write here for an expert that is not local. */
    routing->permuted_rows = h->unit_test ? (void *)harness_zeros(h, choices) : harness_nans(h, choices * sizeof(int));
    routing->starts = harness_nans(h, (shape.count + 1) * sizeof(int));
    routing->sources = harness_nans(h, permuted_rows * sizeof(int));
    routing->weights = harness_nans(h, permuted_rows * sizeof(float));
    routing->tiles = harness_nans(h, routing_max_tiles(routing, MIN_EXPERT_TILE_ROWS) * sizeof *routing->tiles);
    routing->sigmoid.row_scales = harness_nans(h, routing->batch->rows * sizeof(float));
    return routing;
}

void routing_draw_bias(struct harness *h, struct routing *shape)
{
    if (routing_is_sigmoid(shape))
        shape->sigmoid.choice_bias = harness_scaled(h, 1, shape->experts, 0.125F).data;
}

/* Returns how many of the values are better than value `index`. A tie goes to the lower index. */
static int count_better(const double *values, int count, int index)
{
    int better = 0;
    for (int other = 0; other < count; other++)
        better += values[other] > values[index] || (values[other] == values[index] && other < index);
    return better;
}

/* Sets `chosen` for each of a row's experts. */
static void choose(struct harness *h, const struct routing *routing, const float *logits, bool *chosen)
{
    const struct sigmoid_router *router = &routing->sigmoid;
    int experts = routing->experts, size = experts / MAX(router->groups, 1);
    double *values = harness_host(h, experts, sizeof *values), sums[MAX_EXPERT_GROUPS] = {0};
    for (int i = 0; i < experts; i++)
        values[i] = routing_is_sigmoid(routing) ? formula_sigmoid(logits[i]) + router->choice_bias[i] : logits[i];
    for (int i = 0; router->groups > 0 && i < experts; i++)
        sums[i / size] += count_better(values + i - i % size, size, i % size) < 2 ? values[i] : 0;
    for (int i = 0; router->groups > 0 && i < experts; i++)
        values[i] = count_better(sums, router->groups, i / size) < router->top_groups ? values[i] : -INFINITY;
    for (int i = 0; i < experts; i++)
        chosen[i] = count_better(values, experts, i) < routing->top_k;
}

static bool is_chosen(const struct routes *routes, int row, int expert)
{
    return routes->chosen[row * routes->routing->experts + expert];
}

struct routes routing_list_routes(struct harness *h, const struct routing *routing, struct tensor logits)
{
    size_t room = routing ? routing_max_permuted_rows(routing) : logits.rows;
    struct routes routes = {routing, logits, 0, harness_host(h, room, sizeof(int)), harness_host(h, room, sizeof(int))};
    routes.chosen = harness_host(h, (size_t)logits.rows * logits.width, sizeof *routes.chosen);
    for (int row = 0; routing && row < logits.rows; row++)
        choose(h, routing, tensor_floats(logits, row), routes.chosen + (size_t)row * logits.width);
    for (int expert = 0; expert < (routing ? routing->count : 1); expert++) {
        for (int row = 0; row < logits.rows; row++) {
            if (routing && !is_chosen(&routes, row, routing->first + expert))
                continue;
            routes.rows[routes.count] = row;
            routes.experts[routes.count++] = expert;
        }
    }
    if (routing && routing->starts[routing->count] != routes.count)
        h->fatal("the routing has %d permuted rows, and not %d", routing->starts[routing->count], routes.count);
    return routes;
}

/* From the logits to the weight of each permuted row. */
static void weights_formula(const struct evaluation *e)
{
    const struct routes *routes = e->context;
    const struct routing *routing = routes->routing;
    for (int i = 0; i < routes->count; i++) {
        const double *logits = e->in[0] + (size_t)routes->rows[i] * routing->experts;
        bool is_sigmoid = routing_is_sigmoid(routing);
        double (*score)(double) = is_sigmoid ? formula_sigmoid : exp, sum = 0;
        for (int expert = 0; expert < routing->experts; expert++)
            sum += !routing->normalizes || is_chosen(routes, routes->rows[i], expert) ? score(logits[expert]) : 0;
        e->out[i] = score(logits[routing->first + routes->experts[i]]) * (is_sigmoid ? routing->sigmoid.scale : 1) /
                    (is_sigmoid && !routing->normalizes ? 1 : sum);
    }
}

/* Returns the list's last element. */
static int record_list(struct harness *h, const int *list, int count)
{
    int32_t *host = harness_host(h, (size_t)count, sizeof *host);
    h->device->download(h->device, host, list, (size_t)count * sizeof *host);
    harness_record_integers(h, host, (size_t)count);
    return host[count - 1];
}

/* Returns the number of permuted rows. */
static int run_routing(struct harness *h, struct routing shape, int rows, int padding)
{
    struct device *device = h->device;
    struct tensor logits = harness_tensor(h, DTYPE_F32, rows, shape.experts);
    routing_draw_bias(h, &shape);
    const struct routing *routing = routing_make(h, shape, logits, padding);
    while (harness_repeat(h, (double)tensor_bytes(logits))) {
        device->copy(device, routing->scores.data, logits.data, tensor_extent(logits));
        device->linear.route(device, routing);
    }
    int permuted_rows = record_list(h, routing->starts, routing->count + 1);
    struct tensor weights = tensor_of_floats(routing->weights, permuted_rows);
    record_list(h, routing->top_experts, rows * routing->top_k);
    record_list(h, routing->permuted_rows, (rows + padding) * routing->top_k);
    record_list(h, routing->sources, permuted_rows);
    harness_record(h, weights, FP32);
    harness_record(h, tensor_rows(routing->scores, 0, rows), FP32);

    struct tensor dweights = tensor_of_floats(harness_floats(h, (size_t)permuted_rows), permuted_rows);
    struct tensor dlogits = harness_blank(h, device->activations, rows + padding, routing->experts);
    device->linear.route_backward(device, routing, dweights.data, dlogits);
    dlogits.rows = rows;
    harness_record(h, dlogits, ACTIVATIONS);
    if (h->unit_test) {
        struct routes routes = routing_list_routes(h, routing, logits);
        formula_check(h, &(struct formula){weights_formula, &routes, weights, dweights, {{logits, dlogits}}});
    }
    return permuted_rows;
}

/* Where the logits are exact in bf16, some of them tie. */
static void check_routing(struct harness *h)
{
    if (h->large) {
        run_routing(h, (struct routing){NULL, 128, 8, 0, 128, .normalizes = true}, 4 * h->large, 0);
        return;
    }
    run_routing(h, (struct routing){NULL, 75, 3, 30, 40}, 64, 0);
    run_routing(h, (struct routing){NULL, 75, 3, 0, 75, .normalizes = true}, 1, 3);
    run_routing(h, (struct routing){NULL, 12, 10, 0, 12, .normalizes = true}, 230, 5);
}

static void check_sigmoid_routing(struct harness *h)
{
    if (h->large) {
        run_routing(h, (struct routing){NULL, 512, 22, 0, 512, true, {5}}, 4 * h->large, 0);
        return;
    }
    run_routing(h, (struct routing){NULL, 75, 6, 30, 40, true, {2.5F, 5, 2}}, 33, 2);
    run_routing(h, (struct routing){NULL, 140, 5, 0, 40, false, {0.5F, 2, 1}}, 9, 0);
    run_routing(h, (struct routing){NULL, 64, 6, 0, 30, true, {1, MAX_EXPERT_GROUPS, 3}}, 5, 0);
    run_routing(h, (struct routing){NULL, 1024, 35, 990, 34, true, {5}}, 3, 1);
}

static void check_routing_edges(struct harness *h)
{
    enum { ROWS = 9, TOP_K = 4 };
    for (int normalizes = 0; normalizes < 2; normalizes++) {
        int permuted_rows = run_routing(h, (struct routing){NULL, 19, TOP_K, 5, 8, normalizes}, ROWS, 0);
        if (permuted_rows < ROWS || permuted_rows == ROWS * TOP_K)
            h->fatal("the rows are meant to choose many of the local experts, and some others");
    }
}

const struct check routing_checks[] = {
    {"routing", check_routing, ALL_SHAPES, "B"},
    {"routing-sigmoid", check_sigmoid_routing, ALL_SHAPES, "B"},
    {"routing-edges", check_routing_edges, UNIT_TESTS_ONLY},
    {0},
};
