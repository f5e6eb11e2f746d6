#include "launcher/selftest/linear_example.h"

#define PADDING 2
#define DOWN_ENTRY 2

struct tensor example_blank(struct trial *trial, enum dtype dtype, int rows, int width)
{
    struct tensor tensor = {NULL, dtype, rows, width, tensor_stride(width)};
    tensor.data = trial_workspace(trial, tensor_extent(tensor));
    return tensor;
}

/* A copy of some rows, and then `padding` rows of NaNs. */
static struct tensor copy_rows(struct trial *trial, struct tensor from, int first, int rows, int padding)
{
    struct tensor copy = example_blank(trial, from.dtype, rows + padding, from.width);
    from = tensor_rows(from, first, rows);
    trial->device->copy(trial->device, copy.data, from.data, tensor_extent(from));
    return copy;
}

static int *blank_list(struct trial *trial, int count)
{
    return trial_workspace(trial, (size_t)count * sizeof(int));
}

struct routing *example_routing(struct trial *trial, const struct routing *numbers, struct tensor logits, int padding)
{
    struct routing *routing = memcpy(trial_host(trial, 1, sizeof *routing), numbers, sizeof *routing);
    routing->batch = trial_batch(trial, &(struct segment){.rows = logits.rows, .parent = -1}, 1, padding);
    routing->scores = copy_rows(trial, logits, 0, logits.rows, padding);
    routing->top_experts = blank_list(trial, routing->batch->rows * routing->top_k);
    routing->permuted_rows = blank_list(trial, routing->batch->rows * routing->top_k);
    routing->starts = blank_list(trial, routing->count + 1);
    routing->sources = blank_list(trial, routing_permuted_rows(routing));
    routing->weights = trial_workspace(trial, (size_t)routing_permuted_rows(routing) * sizeof(float));
    routing->tiles =
        trial_workspace(trial, (size_t)routing_tiles(routing, SHORTEST_EXPERT_TILE) * sizeof *routing->tiles);
    return routing;
}

static int held_experts(const struct example_shape *shape)
{
    return shape->kind == EXAMPLE_EXPERTS ? shape->routing.count : 1;
}

static int outputs_of(const struct linear *op)
{
    int outputs = 0;
    for (int i = 0; i < op->part_count; i++)
        outputs += op->parts[i].weight.outputs;
    return outputs;
}

/* Only a factor whose width is aligned has rows that are. */
static struct factor make_factor(struct trial *trial, int rank, int width, int copies)
{
    size_t stride = (size_t)width + (width % ROW_ALIGNMENT ? 3 : 0), count = (size_t)rank * stride;
    return (struct factor){trial_activations(trial, 1, (int)count * copies).data,
                           trial_random(trial, count * (size_t)copies), stride, copies > 1 ? count : 0};
}

/* Experts share the factor on the side of the batch's rows. */
static void make_lora(struct example *example, const struct linear_part *part, bool combines)
{
    int experts = held_experts(&example->shape);
    for (int i = 0; i < EXAMPLE_ADAPTERS; i++) {
        struct lora *lora = &example->loras[i][part->lora];
        if (i == 1 && part->lora == 1 && !example->shape.regular)
            continue;
        lora->a = make_factor(example->trial, example->spans[i].rank, part->weight.inputs, combines ? experts : 1);
        lora->b = make_factor(example->trial, example->spans[i].rank, part->weight.outputs, combines ? 1 : experts);
    }
}

static void make_parts(struct example *example, struct linear *op, int inputs, const int *outputs, int first_entry)
{
    const struct example_shape *shape = &example->shape;
    struct trial *trial = example->trial;
    struct matrix weights[LINEAR_MOST_PARTS];
    for (; op->part_count < LINEAR_MOST_PARTS && outputs[op->part_count] > 0; op->part_count++)
        weights[op->part_count] = (struct matrix){NULL, shape->weights, outputs[op->part_count], inputs};
    trial_matrices(trial, weights, op->part_count, held_experts(shape));
    for (int i = 0; i < op->part_count; i++) {
        const float *bias = shape->biased ? trial_random(trial, (size_t)outputs[i]) : NULL;
        op->parts[i] = (struct linear_part){weights[i], bias, first_entry + i};
        make_lora(example, &op->parts[i], op == &example->down);
    }
    struct linear unrun = *op;
    struct error err;
    unrun.x = (struct tensor){NULL, trial->device->activations, 0, inputs, tensor_stride(inputs)};
    unrun.y = (struct tensor){NULL, shape->precise ? DTYPE_F32 : unrun.x.dtype, 0, outputs_of(op),
                              tensor_stride(outputs_of(op))};
    unrun.routing = shape->kind == EXAMPLE_EXPERTS ? &shape->routing : NULL;
    if (trial->device->linear.prepare && !trial->device->linear.prepare(trial->device, &unrun, &err))
        world_abort("%s", err.message);
}

struct example *example_make(struct trial *trial, const struct example_shape *shape)
{
    struct example *example = trial_host(trial, 1, sizeof *example);
    int rows = shape->rows, eighth = rows / 8, bare = shape->regular ? 0 : rows / 16;
    *example = (struct example){trial, *shape};
    example->spans[0] = (struct lora_span){bare, rows - eighth - 2 * bare, shape->rank, 0.25F};
    example->spans[1] =
        (struct lora_span){rows - eighth, eighth, shape->regular ? shape->rank : CEIL_DIV(shape->rank, 2), 0.125F};
    make_parts(example, &example->up, shape->inputs, shape->outputs, 0);
    if (shape->kind != EXAMPLE_GROUP)
        make_parts(example, &example->down, shape->outputs[0], (int[]){shape->inputs, 0}, DOWN_ENTRY);
    int outputs = shape->kind == EXAMPLE_GROUP ? outputs_of(&example->up) : shape->inputs;
    example->x = trial_activations(trial, rows, shape->inputs);
    example->dy = trial_activations(trial, rows, outputs);
    example->gates = trial_tensor(trial, DTYPE_F32, rows, MAX(shape->routing.experts, 1));
    example->old_y = shape->accumulates ? trial_activations(trial, rows, outputs) : (struct tensor){0};
    example->old_dx = shape->accumulates ? trial_activations(trial, rows, shape->inputs) : (struct tensor){0};
    return example;
}

/* One batch's operations. */
struct run {
    struct trial *trial;
    struct linear up, down;
    struct linear_gradients dup, ddown;
    struct tensor dscales;
    struct example_results results;
};

enum values { GIVEN, ZEROS, NANS };

/* Returns the factor with a gradient of its own. */
static struct factor use_factor(const struct example *example, struct factor factor, int rank, enum values values,
                                struct tensor *gradient)
{
    struct trial *trial = example->trial;
    if (!factor.values)
        return factor;
    size_t count = (size_t)rank * factor.stride * (size_t)(factor.expert_stride ? held_experts(&example->shape) : 1);
    *gradient = tensor_of_floats(trial_zeros(trial, count), (int)count);
    trial->device->copy(trial->device, gradient->data, factor.gradient, count * sizeof(float));
    factor.gradient = gradient->data;
    if (values != GIVEN)
        factor.values = values == NANS ? trial_workspace(trial, count * sizeof(float)) : trial_zeros(trial, count);
    return factor;
}

static struct lora_spans use_spans(const struct example *example, struct example_batch batch,
                                   struct example_results *results)
{
    struct lora_span spans[EXAMPLE_ADAPTERS + 1];
    struct lora_spans used = {0};
    int end = 0;
    for (int i = 0; i < EXAMPLE_ADAPTERS && batch.adapters != ADAPTERS_NONE; i++) {
        struct lora_span span = example->spans[i];
        int first = MAX(span.first_row - batch.first, 0);
        int rows = MIN(span.first_row + span.rows - batch.first, batch.rows) - first;
        if (rows <= 0)
            continue;
        enum values values = i == 1 && batch.adapters == ADAPTERS_SECOND_IS_NAN ? NANS : GIVEN;
        struct lora table[EXAMPLE_ENTRIES];
        for (size_t entry = 0; entry < EXAMPLE_ENTRIES; entry++) {
            struct tensor *gradients = &results->gradients[i][2 * entry];
            table[entry].a = use_factor(example, example->loras[i][entry].a, span.rank, values, &gradients[0]);
            table[entry].b = use_factor(example, example->loras[i][entry].b, span.rank,
                                        batch.adapters == ADAPTERS_B_IS_ZERO ? ZEROS : values, &gradients[1]);
        }
        spans[used.count++] = (struct lora_span){first, rows, span.rank, span.scale,
                                                 trial_list(example->trial, table, EXAMPLE_ENTRIES, sizeof *table)};
        used.rank = MAX(used.rank, (int)tensor_stride(span.rank));
        end = first + rows;
    }
    if (used.count == 0)
        return used;
    if (!example->shape.regular)
        spans[used.count++] = (struct lora_span){end};
    used.each = trial_list(example->trial, spans, (size_t)used.count, sizeof *spans);
    return used;
}

/* Gives an operation that has its x what else it needs. */
static void complete(struct trial *trial, struct linear *op, struct linear_gradients *d, int permuted_rows)
{
    struct device *device = trial->device;
    op->intermediate = example_blank(trial, device->activations, permuted_rows, op->part_count * op->spans.rank);
    d->intermediate = example_blank(trial, device->activations, permuted_rows, op->intermediate.width);
    op->workspace = trial_workspace(
        trial, MAX(device->linear.workspace(device, op, false), device->linear.workspace(device, op, true)));
}

/* Puts the activation and the down projection between `up` and the results. */
static void add_network(const struct example *example, struct run *run, struct tensor gates, int padding)
{
    struct trial *trial = example->trial;
    enum dtype dtype = trial->device->activations;
    struct swiglu *activation = &run->up.activation;
    int permuted_rows = run->up.x.rows, width = example->shape.outputs[0];
    if (example->shape.kind == EXAMPLE_EXPERTS) {
        struct routing *routing = example_routing(trial, &example->shape.routing, gates, padding);
        trial->device->linear.route(trial->device, routing);
        permuted_rows = routing_permuted_rows(routing);
        run->up.routing = run->down.routing = routing;
        run->down.combines = true;
        run->down.accumulates = example->shape.accumulates;
        activation->scales = (struct tensor){routing->weights, DTYPE_F32, permuted_rows, 1, 1};
        activation->used_rows = &routing->starts[routing->count];
        run->dscales = (struct tensor){trial_zeros(trial, (size_t)permuted_rows), DTYPE_F32, permuted_rows, 1, 1};
        run->results.dgates = example_blank(trial, dtype, run->up.x.rows, routing->experts);
    } else if (example->shape.kind == EXAMPLE_SHARED_EXPERT) {
        activation->scales = copy_rows(trial, gates, 0, gates.rows, padding);
        activation->sigmoid = true;
        run->results.dgates = run->dscales = example_blank(trial, dtype, permuted_rows, 1);
    }
    run->down.spans = run->up.spans;
    run->down.x = activation->hidden = example_blank(trial, dtype, permuted_rows, width);
    run->down.y = run->up.y;
    run->ddown = (struct linear_gradients){run->dup.y, .x = example_blank(trial, dtype, permuted_rows, width)};
    run->up.y = run->dup.y = example_blank(trial, dtype, permuted_rows, 2 * width);
    run->up.keeps_y = true;
    complete(trial, &run->down, &run->ddown, permuted_rows);
}

static void forward_and_backward(const struct run *run)
{
    struct device *device = run->trial->device;
    device->linear.forward(device, &run->up);
    if (run->down.part_count > 0) {
        device->linear.forward(device, &run->down);
        device->linear.backward(device, &run->down, &run->ddown);
        device->linear.swiglu_backward(device, &run->up.activation, run->up.y, run->ddown.x, run->dscales);
        device->linear.lora_gradients(device, &run->down, &run->ddown);
    }
    device->linear.backward(device, &run->up, &run->dup);
    device->linear.lora_gradients(device, &run->up, &run->dup);
    if (run->up.routing)
        device->linear.route_backward(device, run->up.routing, run->dscales.data, run->results.dgates);
}

/* What the backward pass has computed again must be what a forward pass gives, even one that does not keep y. */
static void compare_hidden(const struct run *run)
{
    struct device *device = run->trial->device;
    struct linear up = run->up;
    struct tensor again = up.activation.hidden;
    int rows = again.rows - PADDING;
    up.keeps_y = false;
    up.activation.hidden = example_blank(run->trial, again.dtype, again.rows, again.width);
    device->linear.forward(device, &up);
    if (up.routing)
        device->download(device, &rows, up.activation.used_rows, sizeof rows);
    trial_same_bits(run->trial, tensor_rows(again, 0, rows), tensor_rows(up.activation.hidden, 0, rows));
}

struct example_results example_run(const struct example *example, struct example_batch batch)
{
    struct trial *trial = example->trial;
    const struct example_shape *shape = &example->shape;
    enum dtype dtype = trial->device->activations;
    int padding = shape->regular ? 0 : PADDING, rows = batch.rows + padding;
    struct run run = {trial, example->up, example->down};
    struct example_results *results = &run.results;
    results->y = shape->accumulates ? copy_rows(trial, example->old_y, batch.first, batch.rows, padding)
                                    : example_blank(trial, shape->precise ? DTYPE_F32 : dtype, rows, example->dy.width);
    results->dx = shape->accumulates ? copy_rows(trial, example->old_dx, batch.first, batch.rows, padding)
                                     : example_blank(trial, dtype, rows, shape->inputs);
    run.up.spans = use_spans(example, batch, results);
    run.up.x = copy_rows(trial, example->x, batch.first, batch.rows, padding);
    run.up.y = results->y;
    run.dup = (struct linear_gradients){copy_rows(trial, example->dy, batch.first, batch.rows, padding),
                                        .x = results->dx, .accumulates = shape->accumulates};
    if (shape->kind != EXAMPLE_GROUP)
        add_network(example, &run, tensor_rows(example->gates, batch.first, batch.rows), padding);
    complete(trial, &run.up, &run.dup, run.up.y.rows);

    double weights = (double)shape->inputs * (outputs_of(&run.up) + (run.down.part_count > 0 ? shape->outputs[0] : 0));
    forward_and_backward(&run);
    while (batch.timed && trial_repeats(trial, 4 * weights * run.up.y.rows))
        forward_and_backward(&run);
    if (shape->kind != EXAMPLE_GROUP && batch.rows == shape->rows && batch.adapters == ADAPTERS_AS_GIVEN)
        compare_hidden(&run);
    results->y.rows = results->dx.rows = batch.rows;
    results->dgates.rows = results->dgates.data ? batch.rows : 0;
    return *results;
}
