#include "launcher/selftest/checks/network.h"

#include "launcher/selftest/checks/activation.h"
#include "launcher/selftest/checks/routing.h"

#define DOWN_LORA 2 /* the down projection's entry in the adapters' tables */

static int local_experts(const struct network_shape *shape)
{
    return shape->kind == NETWORK_EXPERTS ? shape->routing.count : 1;
}

static int total_outputs(const struct linear *op)
{
    int outputs = 0;
    for (int i = 0; i < op->part_count; i++)
        outputs += op->parts[i].weight.outputs;
    return outputs;
}

/* A factor's rows are aligned only if its width is. */
static struct factor make_factor(const struct network *network, int lora_rank, int width, int copies)
{
    size_t gap = width % ROW_ALIGNMENT && network->shape.layout != LAYOUT_SINGLE ? 3 : 0;
    size_t stride = (size_t)width + gap, count = (size_t)lora_rank * stride;
    const void *values = harness_activations(network->h, 1, (int)count * copies).data;
    return (struct factor){values, harness_floats(network->h, count * copies), stride, copies > 1 ? count : 0};
}

/* Experts share the factor on the side of the batch's rows. */
static void make_loras(struct network *network, const struct linear_part *part, bool combines)
{
    int experts = local_experts(&network->shape);
    for (int i = 0; i < NETWORK_ADAPTERS; i++) {
        struct lora *lora = &network->loras[i][part->lora];
        if (i == 1 && part->lora == 1 && network->shape.layout == LAYOUT_IRREGULAR)
            continue;
        lora->a = make_factor(network, network->spans[i].rank, part->weight.inputs, combines ? experts : 1);
        lora->b = make_factor(network, network->spans[i].rank, part->weight.outputs, combines ? 1 : experts);
    }
}

static void make_parts(struct network *network, struct linear *op, int inputs, const int *outputs, int first_lora)
{
    const struct network_shape *shape = &network->shape;
    struct harness *h = network->h;
    struct matrix weights[LINEAR_MAX_PARTS];
    for (; op->part_count < LINEAR_MAX_PARTS && outputs[op->part_count] > 0; op->part_count++)
        weights[op->part_count] = (struct matrix){NULL, shape->weights, outputs[op->part_count], inputs,
                                                  .quantization = shape->quantization[first_lora + op->part_count]};
    harness_matrices(h, weights, &network->plain_weights[first_lora], op->part_count, local_experts(shape));
    for (int i = 0; i < op->part_count; i++) {
        const float *bias = shape->biased ? harness_floats(h, (size_t)local_experts(shape) * weights[i].outputs) : NULL;
        op->parts[i] = (struct linear_part){weights[i], bias, first_lora + i};
        make_loras(network, &op->parts[i], op == &network->down);
    }
    struct linear shapes = *op;
    struct error err;
    shapes.x = (struct tensor){NULL, h->device->activations, 0, inputs, h->stride(inputs)};
    shapes.y = (struct tensor){NULL, shape->fp32_output ? DTYPE_F32 : shapes.x.dtype, 0, total_outputs(op),
                               h->stride(total_outputs(op))};
    shapes.routing = shape->kind == NETWORK_EXPERTS ? &shape->routing : NULL;
    if (h->device->linear.prepare && !h->device->linear.prepare(h->device, &shapes, &err))
        h->fatal("%s", err.message);
}

const struct network *network_make(struct harness *h, const struct network_shape *shape)
{
    struct network *network = harness_host(h, 1, sizeof *network);
    bool irregular = shape->layout == LAYOUT_IRREGULAR, single = shape->layout == LAYOUT_SINGLE;
    int rows = shape->rows, gap = irregular ? rows / 16 : 0;
    int first = single ? rows / 3 : gap, second = single ? rows : rows - rows / 8;
    *network = (struct network){h, *shape};
    routing_draw_bias(h, &network->shape.routing);
    network->spans[0] = (struct lora_span){first, second - gap - first, shape->lora_rank, 0.25F};
    network->spans[1] = (struct lora_span){second, rows - second, CEIL_DIV(shape->lora_rank, 1 + irregular), 0.125F};
    make_parts(network, &network->up, shape->inputs, shape->outputs, 0);
    if (shape->kind != NETWORK_DENSE)
        make_parts(network, &network->down, shape->outputs[0], (int[]){shape->inputs, 0}, DOWN_LORA);
    int outputs = shape->kind == NETWORK_DENSE ? total_outputs(&network->up) : shape->inputs;
    network->x = harness_activations(h, rows, shape->inputs);
    network->dy = harness_activations(h, rows, outputs);
    network->gates = harness_tensor(h, DTYPE_F32, rows, MAX(shape->routing.experts, 1));
    if (shape->accumulates) {
        network->initial_y = harness_activations(h, rows, outputs);
        network->initial_dx = harness_activations(h, rows, shape->inputs);
    }
    return network;
}

/* The operations of one batch. */
struct operations {
    const struct network *network;
    struct network_batch batch;
    int padding;
    struct linear up, down;
    struct linear_gradients dup, ddown; /* the gradients of `up` and `down` */
    struct tensor gate_up, hidden;      /* what `up` gave, for the formulas: the backward pass overwrites both */
    struct tensor dscales;
    struct tensor activation_dscales; /* for the formulas: `dscales` before the term of the experts' bias is added */
    struct network_results results;
};

static struct tensor copy_batch_rows(const struct operations *ops, struct tensor all)
{
    return harness_copy(ops->network->h, tensor_rows(all, ops->batch.first, ops->batch.rows), ops->padding);
}

enum factor_values { GIVEN, ZEROS, NANS };

/* Returns the factor with its own copy of the gradient, which is also stored in `gradient`. */
static struct factor copy_factor(const struct network *network, struct factor factor, int lora_rank,
                                 enum factor_values values, struct tensor *gradient)
{
    struct harness *h = network->h;
    if (!factor.values)
        return factor;
    size_t count = (size_t)lora_rank * factor.stride * (factor.expert_stride ? local_experts(&network->shape) : 1);
    *gradient = tensor_of_floats(harness_zeros(h, count), (int)count);
    h->device->copy(h->device, gradient->data, factor.gradient, count * sizeof(float));
    factor.gradient = gradient->data;
    if (values != GIVEN)
        factor.values = values == NANS ? harness_nans(h, count * sizeof(float)) : harness_zeros(h, count);
    return factor;
}

static struct lora_spans make_spans(struct operations *ops)
{
    const struct network *network = ops->network;
    struct network_batch batch = ops->batch;
    struct lora_span spans[NETWORK_ADAPTERS + 1];
    struct lora_spans used = {0};
    int end = 0;
    for (int i = 0; i < NETWORK_ADAPTERS && batch.adapters != ADAPTERS_NONE; i++) {
        struct lora_span span = network->spans[i];
        int first = MAX(span.first_row - batch.first, 0);
        int rows = MIN(span.first_row + span.rows - batch.first, batch.rows) - first;
        if (rows <= 0)
            continue;
        enum factor_values values = i == 1 && batch.adapters == ADAPTERS_SECOND_IS_NAN ? NANS : GIVEN;
        struct lora table[NETWORK_LORAS];
        for (size_t entry = 0; entry < NETWORK_LORAS; entry++) {
            struct tensor *gradients = &ops->results.gradients[i][2 * entry];
            table[entry].a = copy_factor(network, network->loras[i][entry].a, span.rank, values, &gradients[0]);
            table[entry].b = copy_factor(network, network->loras[i][entry].b, span.rank,
                                         batch.adapters == ADAPTERS_B_IS_ZERO ? ZEROS : values, &gradients[1]);
        }
        spans[used.count++] = (struct lora_span){first, rows, span.rank, span.scale,
                                                 harness_upload(network->h, table, NETWORK_LORAS, sizeof *table)};
        used.rank = MAX(used.rank, (int)tensor_stride(span.rank));
        end = first + rows;
    }
    if (used.count == 0)
        return used;
    if (ops->padding > 0)
        spans[used.count++] = (struct lora_span){end};
    used.each = harness_upload(network->h, spans, (size_t)used.count, sizeof *spans);
    return used;
}

/* Allocates the LoRA intermediate, its gradient and the workspace of an operation that is otherwise complete. */
static void add_scratch(struct harness *h, struct linear *op, struct linear_gradients *d, int permuted_rows)
{
    struct device *device = h->device;
    int width = op->part_count * op->spans.rank;
    op->intermediate = d->intermediate = (struct tensor){NULL, device->activations, permuted_rows, width, width};
    op->intermediate.data = harness_nans(h, tensor_extent(op->intermediate));
    d->intermediate.data = harness_nans(h, tensor_extent(d->intermediate));
    op->workspace =
        harness_nans(h, MAX(device->linear.workspace(device, op, false), device->linear.workspace(device, op, true)));
}

/* Puts the activation and the down projection between `up` and the results. */
static void add_mlp(struct operations *ops)
{
    const struct network *network = ops->network;
    struct harness *h = network->h;
    enum dtype dtype = h->device->activations;
    struct activation *activation = &ops->up.activation;
    int permuted_rows = ops->up.x.rows, width = network->shape.outputs[0];
    if (network->shape.kind == NETWORK_EXPERTS) {
        struct tensor logits = tensor_rows(network->gates, ops->batch.first, ops->batch.rows);
        struct routing *routing = routing_make(h, network->shape.routing, logits, ops->padding);
        h->device->linear.route(h->device, routing);
        permuted_rows = routing_max_permuted_rows(routing);
        ops->up.routing = ops->down.routing = routing;
        ops->down.combines = true;
        activation->scales = (struct tensor){routing->weights, DTYPE_F32, permuted_rows, 1, 1};
        activation->used_rows = &routing->starts[routing->count];
        ops->dscales = (struct tensor){harness_zeros(h, (size_t)permuted_rows), DTYPE_F32, permuted_rows, 1, 1};
        ops->results.dgates = harness_blank(h, dtype, ops->up.x.rows, routing->experts);
    } else if (network->shape.kind == NETWORK_SHARED_EXPERT) {
        activation->scales = copy_batch_rows(ops, network->gates);
        activation->sigmoid = true;
        ops->results.dgates = ops->dscales = harness_blank(h, dtype, permuted_rows, 1);
    }
    activation->function = network->shape.activation;
    ops->down.accumulates = network->shape.accumulates;
    ops->down.spans = ops->up.spans;
    ops->down.x = harness_blank(h, dtype, permuted_rows, width);
    ops->down.y = ops->up.y;
    ops->ddown = (struct linear_gradients){ops->dup.y, .x = harness_blank(h, dtype, permuted_rows, width)};
    if (ops->up.part_count == 1 && activation_is_gated(activation->function)) {
        ops->up.y = ops->down.x;
        ops->dup.y = ops->ddown.x;
    } else {
        activation->hidden = ops->down.x;
        ops->up.y = ops->dup.y = harness_blank(h, dtype, permuted_rows, ops->up.part_count * width);
        ops->up.keeps_y = true;
    }
    add_scratch(h, &ops->down, &ops->ddown, permuted_rows);
}

static void activation_backward(struct operations *ops)
{
    struct harness *h = ops->network->h;
    struct tensor hidden = ops->up.activation.hidden;
    ops->hidden = formula_save(h, hidden);
    if (h->unit_test) /* activation_backward must compute it again */
        h->device->zero(h->device, hidden.data, tensor_extent(hidden));
    h->device->linear.activation_backward(h->device, &ops->up.activation, ops->up.y, ops->ddown.x, ops->dscales);
    if (ops->down.routing && ops->down.parts[0].bias) {
        ops->activation_dscales = ops->dscales;
        ops->activation_dscales.data = formula_save(h, tensor_of_floats(ops->dscales.data, ops->dscales.rows)).data;
        h->device->linear.expert_bias_backward(h->device, &ops->down, ops->ddown.y, ops->dscales.data);
    }
}

static void forward_and_backward(struct operations *ops)
{
    struct device *device = ops->network->h->device;
    device->linear.forward(device, &ops->up);
    ops->gate_up = formula_save(ops->network->h, ops->up.y);
    if (ops->down.part_count > 0) {
        device->linear.forward(device, &ops->down);
        device->linear.backward(device, &ops->down, &ops->ddown);
        if (ops->up.activation.hidden.data)
            activation_backward(ops);
        device->linear.lora_gradients(device, &ops->down, &ops->ddown);
    }
    device->linear.backward(device, &ops->up, &ops->dup);
    device->linear.lora_gradients(device, &ops->up, &ops->dup);
    if (ops->up.routing)
        device->linear.route_backward(device, ops->up.routing, ops->dscales.data, ops->results.dgates);
}

/* The inputs of a projection's formula are x, what y is added to, the scales of the bias, and then for each part its
 * weight and the A and B of each adapter. */
enum { INPUT_X, INPUT_Y, INPUT_BIAS_SCALES, INPUT_PARTS, INPUTS_PER_PART = 1 + 2 * NETWORK_ADAPTERS };
_Static_assert(INPUT_PARTS + LINEAR_MAX_PARTS * INPUTS_PER_PART <= FORMULA_MAX_INPUTS, "too many inputs");

struct projection {
    const struct network *network;
    const struct linear *op;
    const struct routes *routes;
};

/* Adds one part's outputs for one route to y. `in` is the part's inputs. */
static void project_row(const struct projection *p, const struct linear_part *part, double *const *in, int route,
                        const double *x, double bias_scale, double *y)
{
    size_t inputs = part->weight.inputs, outputs = part->weight.outputs, expert = p->routes->experts[route];
    for (size_t i = 0, output = expert * outputs; i < outputs; i++, output++)
        y[i] += formula_dot(x, in[0] + output * inputs, inputs) + (part->bias ? part->bias[output] * bias_scale : 0);
    for (int adapter = 0, row = p->routes->rows[route]; adapter < NETWORK_ADAPTERS; adapter++) {
        const struct lora_span *span = &p->network->spans[adapter];
        const struct lora *lora = &p->network->loras[adapter][part->lora];
        if (!lora->a.values || row < span->first_row || row >= span->first_row + span->rows)
            continue;
        for (int r = 0; r < span->rank; r++) {
            const double *a = in[1 + 2 * adapter] + expert * lora->a.expert_stride + r * lora->a.stride;
            const double *b = in[2 + 2 * adapter] + expert * lora->b.expert_stride + r * lora->b.stride;
            double intermediate = span->scale * formula_dot(x, a, inputs);
            for (size_t i = 0; i < outputs; i++)
                y[i] += intermediate * b[i];
        }
    }
}

static void projection_formula(const struct evaluation *e)
{
    const struct projection *p = e->context;
    const struct linear *op = p->op;
    if (e->in[INPUT_Y])
        memcpy(e->out, e->in[INPUT_Y], (size_t)p->network->shape.rows * op->y.width * sizeof *e->out);
    for (int route = 0; route < p->routes->count; route++) {
        size_t row = p->routes->rows[route];
        const double *x = e->in[INPUT_X] + (op->combines ? (size_t)route : row) * op->x.width;
        double *y = e->out + (op->combines ? row : (size_t)route) * op->y.width;
        double bias_scale = e->in[INPUT_BIAS_SCALES] ? e->in[INPUT_BIAS_SCALES][route] : 1;
        for (size_t i = 0; i < (size_t)op->part_count; y += op->parts[i++].weight.outputs)
            project_row(p, &op->parts[i], &e->in[INPUT_PARTS + i * INPUTS_PER_PART], route, x, bias_scale, y);
    }
}

static void check_projection_formula(const struct operations *ops, const struct linear *op, struct tensor y,
                                     const struct linear_gradients *d, const struct routes *routes)
{
    const struct network *network = ops->network;
    int rows = ops->batch.rows, x_rows = op->combines ? routes->count : rows;
    int y_rows = op->combines ? rows : routes->count;
    struct projection projection = {network, op, routes};
    struct formula formula = {projection_formula, &projection, tensor_rows(y, 0, y_rows), tensor_rows(d->y, 0, y_rows)};
    formula.inputs[INPUT_X] = (struct formula_input){tensor_rows(op->x, 0, x_rows), tensor_rows(d->x, 0, x_rows),
                                                     d->accumulates ? network->initial_dx : (struct tensor){0}};
    if (op->accumulates)
        formula.inputs[INPUT_Y].value = network->initial_y;
    if (op->combines && op->parts[0].bias)
        formula.inputs[INPUT_BIAS_SCALES] = (struct formula_input){tensor_rows(ops->up.activation.scales, 0, x_rows),
                                                                   tensor_rows(ops->dscales, 0, x_rows),
                                                                   tensor_rows(ops->activation_dscales, 0, x_rows)};
    struct formula_input *input = &formula.inputs[INPUT_PARTS];
    for (const struct linear_part *part = op->parts; part < op->parts + op->part_count; part++) {
        input++->value = network->plain_weights[part->lora];
        for (int i = 0; i < 2 * NETWORK_ADAPTERS; i++) {
            const struct lora *lora = &network->loras[i / 2][part->lora];
            const struct factor *factor = i % 2 ? &lora->b : &lora->a;
            struct tensor gradient = ops->results.gradients[i / 2][2 * part->lora + i % 2];
            *input++ = (struct formula_input){tensor_of_floats((float *)factor->values, gradient.width), gradient,
                                              tensor_of_floats(factor->gradient, gradient.width)};
        }
    }
    formula_check(network->h, &formula);
}

static void check_formulas(const struct operations *ops)
{
    struct harness *h = ops->network->h;
    struct routes routes = routing_list_routes(h, ops->up.routing, ops->network->gates);
    check_projection_formula(ops, &ops->up, ops->gate_up, &ops->dup, &routes);
    if (ops->down.part_count > 0)
        check_projection_formula(ops, &ops->down, ops->down.y, &ops->ddown, &routes);
    struct activation op = ops->up.activation;
    if (!op.hidden.data)
        return;
    int rows = op.hidden.rows = op.scales.rows = routes.count;
    struct tensor dscales = ops->activation_dscales.data ? ops->activation_dscales : ops->dscales;
    harness_same_bits(h, op.hidden, tensor_rows(ops->hidden, 0, rows));
    activation_check_formula(h, &op, tensor_rows(ops->gate_up, 0, rows), tensor_rows(ops->ddown.x, 0, rows),
                             tensor_rows(ops->dup.y, 0, rows), tensor_rows(dscales, 0, rows));
}

/* The `hidden` that the backward pass recomputed must have the bits of a forward pass, even without keeps_y. */
static void compare_hidden(const struct operations *ops)
{
    struct harness *h = ops->network->h;
    struct linear up = ops->up;
    struct tensor recomputed = up.activation.hidden;
    int rows = ops->batch.rows;
    up.keeps_y = false;
    up.activation.hidden = harness_blank(h, recomputed.dtype, recomputed.rows, recomputed.width);
    h->device->linear.forward(h->device, &up);
    if (up.routing)
        h->device->download(h->device, &rows, up.activation.used_rows, sizeof rows);
    harness_same_bits(h, tensor_rows(recomputed, 0, rows), tensor_rows(up.activation.hidden, 0, rows));
}

struct network_results network_run(const struct network *network, struct network_batch batch)
{
    struct harness *h = network->h;
    const struct network_shape *shape = &network->shape;
    struct operations ops = {network, batch, shape->layout == LAYOUT_IRREGULAR ? 2 : 0, network->up, network->down};
    struct network_results *results = &ops.results;
    enum dtype dtype = h->device->activations;
    int rows = batch.rows + ops.padding;
    results->y = shape->accumulates ? copy_batch_rows(&ops, network->initial_y)
                                    : harness_blank(h, shape->fp32_output ? DTYPE_F32 : dtype, rows, network->dy.width);
    results->dx =
        shape->accumulates ? copy_batch_rows(&ops, network->initial_dx) : harness_blank(h, dtype, rows, shape->inputs);
    ops.up.spans = make_spans(&ops);
    ops.up.x = copy_batch_rows(&ops, network->x);
    ops.up.y = results->y;
    ops.dup = (struct linear_gradients){copy_batch_rows(&ops, network->dy), .x = results->dx,
                                        .accumulates = shape->accumulates};
    if (shape->kind != NETWORK_DENSE)
        add_mlp(&ops);
    add_scratch(h, &ops.up, &ops.dup, ops.up.y.rows);

    double weights = (double)shape->inputs * (total_outputs(&ops.up) + ops.down.x.width);
    forward_and_backward(&ops);
    while (batch.timed && harness_repeat(h, 4 * weights * ops.up.y.rows))
        forward_and_backward(&ops);
    bool whole = batch.rows == shape->rows && batch.adapters == ADAPTERS_AS_GIVEN;
    if (whole && h->unit_test)
        check_formulas(&ops);
    if (whole && ops.up.activation.hidden.data)
        compare_hidden(&ops);
    results->y.rows = results->dx.rows = batch.rows;
    results->dgates.rows = results->dgates.data ? batch.rows : 0;
    return *results;
}
