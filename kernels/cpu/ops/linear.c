/* Linear layers with LoRA (`struct linear`), forward and backward.
 *
 * An op is computed one part and one expert at a time. For each, the LoRA shrink of every span comes first, and then
 * one matmul by the frozen weight, into which the LoRA expands are fused as addends. The backward pass is the same with
 * the weight transposed and the factors A and B swapped.
 *
 * With a routing, the workspace holds permuted rows: an input with the batch's rows is first copied there ("dispatch"),
 * and an output with the batch's rows is summed from there ("combine"). */
#include "kernels/cpu/ops/linear.h"

#include "kernels/cpu/ops/dot_products.h"
#include "kernels/cpu/ops/matmul.h"

/* A LoRA span, restricted to one projection. With a routing, its rows count from the expert's first permuted row. */
struct span {
    size_t first_row, rows, lora_rank;
    float scale;
    struct lora lora;
};

/* One part of an op for one expert, with views of just its rows and columns. Tensors that are not needed are
 * omitted. */
struct projection {
    struct cpu *cpu;
    struct matrix weight;
    const float *bias, *bias_scales; /* each row has a scale; all ones if NULL */
    bool accumulates;
    const struct span *spans;
    size_t span_count;
    struct tensor x, y, intermediate;
    struct linear_gradients d;
};

/* The LoRA shrink: sets intermediate = scale * activations * transpose(factor) for the span's rows. */
static void shrink(struct cpu *cpu, const struct span *span, const struct factor *factor, struct tensor activations,
                   struct tensor intermediate)
{
    dot_products_run(cpu, &(struct dot_products){
                              .rows = span->rows,
                              .columns = span->lora_rank,
                              .depth = (size_t)activations.width,
                              .a = tensor_floats(activations, span->first_row),
                              .a_stride = activations.stride,
                              .b = factor->values,
                              .b_stride = factor->stride,
                              .scale = span->scale,
                              .c = tensor_floats(intermediate, span->first_row),
                              .c_stride = intermediate.stride,
                          });
}

/* The LoRA expand: returns the term `intermediate` times `factor`, which a matmul adds to the span's rows. */
static struct matmul_addend expand_addend(const struct span *span, const struct factor *factor,
                                          struct tensor intermediate)
{
    return (struct matmul_addend){span->first_row, span->rows, span->lora_rank,
                                  matmul_a_rows(tensor_floats(intermediate, span->first_row), intermediate.stride),
                                  matmul_b_rows(factor->values, factor->stride)};
}

/* Adds transpose(intermediate) * activations, over the span's rows, to the factor's gradient if it has one. */
static void add_gradient(struct cpu *cpu, const struct span *span, const struct factor *factor,
                         struct tensor intermediate, struct tensor activations)
{
    if (factor->gradient)
        matmul_parallel(cpu,
                        &(struct matmul){
                            .rows = span->lora_rank,
                            .columns = (size_t)activations.width,
                            .depth = span->rows,
                            .a = matmul_a_transposed(tensor_floats(intermediate, span->first_row), intermediate.stride),
                            .b = matmul_b_rows(tensor_floats(activations, span->first_row), activations.stride),
                            .c = factor->gradient,
                            .c_stride = factor->stride,
                            .mode = MATMUL_ADD,
                        });
}

static void bias_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct projection *p = argument;
    size_t width = (size_t)p->y.width;
    for (size_t row = begin; row < end; row++) {
        float *y = tensor_floats(p->y, row);
        vec scale = vec_splat(p->bias_scales ? p->bias_scales[row] : 1);
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES)
            vec_store_partial(y + i, left,
                              vec_fma(vec_load_partial(p->bias + i, left), scale, vec_load_partial(y + i, left)));
    }
}

static void project(const struct projection *p)
{
    struct matmul_addend addends[p->span_count + 1];
    for (size_t i = 0; i < p->span_count; i++) {
        shrink(p->cpu, &p->spans[i], &p->spans[i].lora.a, p->x, p->intermediate);
        addends[i] = expand_addend(&p->spans[i], &p->spans[i].lora.b, p->intermediate);
    }
    if (!p->y.data)
        return;
    matmul_parallel(p->cpu, &(struct matmul){
                                .rows = (size_t)p->x.rows,
                                .columns = (size_t)p->weight.outputs,
                                .depth = (size_t)p->weight.inputs,
                                .a = matmul_a_rows(p->x.data, p->x.stride),
                                .b = matmul_b_weights(&p->weight),
                                .c = p->y.data,
                                .c_stride = p->y.stride,
                                .mode = p->accumulates ? MATMUL_CONTINUE : MATMUL_SET,
                                .addends = addends,
                                .addend_count = p->span_count,
                            });
    if (p->bias)
        thread_pool_run(p->cpu->thread_pool, (size_t)p->y.rows, rows_per_task((size_t)p->y.width), bias_task, p);
}

/* In the last layer, the gradient is zero in the rows without a loss, such as those of a prompt or an image. */
static void project_backward(const struct projection *p)
{
    struct matmul_addend addends[p->span_count + 1];
    for (size_t i = 0; i < p->span_count; i++) {
        shrink(p->cpu, &p->spans[i], &p->spans[i].lora.b, p->d.y, p->d.intermediate);
        addends[i] = expand_addend(&p->spans[i], &p->spans[i].lora.a, p->d.intermediate);
    }
    if (p->d.x.data)
        matmul_parallel(p->cpu, &(struct matmul){
                                    .rows = (size_t)p->d.y.rows,
                                    .columns = (size_t)p->weight.inputs,
                                    .depth = (size_t)p->weight.outputs,
                                    .a = matmul_a_rows(p->d.y.data, p->d.y.stride),
                                    .b = matmul_b_transposed(matmul_b_weights(&p->weight)),
                                    .c = p->d.x.data,
                                    .c_stride = p->d.x.stride,
                                    .mode = p->d.accumulates ? MATMUL_ADD : MATMUL_SET,
                                    .addends = addends,
                                    .addend_count = p->span_count,
                                    .has_zero_rows = true,
                                });
}

static void add_gradients(const struct projection *p)
{
    for (const struct span *span = p->spans; span < p->spans + p->span_count; span++) {
        add_gradient(p->cpu, span, &span->lora.b, p->intermediate, p->d.y);
        add_gradient(p->cpu, span, &span->lora.a, p->d.intermediate, p->x);
    }
}

static struct factor factor_of_expert(struct factor factor, int expert)
{
    size_t offset = (size_t)expert * factor.expert_stride;
    factor.values = (const float *)factor.values + offset;
    factor.gradient = factor.gradient ? factor.gradient + offset : NULL;
    return factor;
}

/* Returns how many of the expert's rows come from batch rows before `row`. Without a routing, that is `row` itself. */
static size_t expert_row(const struct linear *op, int expert, int row)
{
    return (size_t)(op->routing ? routing_lower_bound(op->routing, expert, row) - op->routing->starts[expert] : row);
}

/* Lists the spans that have rows for this expert and factors for this part, and returns their number. */
static size_t list_spans(const struct linear *op, const struct linear_part *part, int expert, struct span *out)
{
    size_t count = 0;
    for (int i = 0; part->lora >= 0 && i < op->spans.count; i++) {
        const struct lora_span *span = &op->spans.each[i];
        size_t first = expert_row(op, expert, span->first_row);
        size_t rows = expert_row(op, expert, span->first_row + span->rows) - first;
        if (rows == 0 || !span->loras[part->lora].a.values)
            continue;
        struct lora lora = span->loras[part->lora];
        lora = (struct lora){factor_of_expert(lora.a, expert), factor_of_expert(lora.b, expert)};
        out[count++] = (struct span){first, rows, (size_t)span->rank, span->scale, lora};
    }
    return count;
}

static struct tensor submatrix(struct tensor tensor, int first_row, int rows, int first_column, int columns)
{
    return tensor_columns(tensor_rows(tensor, first_row, rows), first_column, columns);
}

/* Calls `compute` for each part and each expert that has rows. With a routing, the tensors that `compute` uses must
 * already have permuted rows. */
static void for_projections(struct cpu *cpu, const struct linear *op, const struct linear_gradients *d, int batch_rows,
                            void (*compute)(const struct projection *p))
{
    const struct routing *routing = op->routing;
    struct span spans[op->spans.count + 1];
    for (int i = 0, column = 0, lora_rank = op->spans.rank; i < op->part_count;
         column += op->parts[i++].weight.outputs) {
        const struct linear_part *part = &op->parts[i];
        for (int expert = 0; expert < (routing ? routing->count : 1); expert++) {
            int first = routing ? routing->starts[expert] : 0;
            int rows = routing ? routing->starts[expert + 1] - first : batch_rows;
            if (rows == 0)
                continue;
            struct projection p = {
                .cpu = cpu,
                .weight = part->weight,
                .bias = part->bias ? part->bias + (size_t)expert * (size_t)part->weight.outputs : NULL,
                .bias_scales = routing && op->combines ? routing->weights + first : NULL,
                .accumulates = op->accumulates && !routing,
                .spans = spans,
                .span_count = list_spans(op, part, expert, spans),
                .x = tensor_rows(op->x, first, rows),
                .y = submatrix(op->y, first, rows, column, part->weight.outputs),
                .intermediate = submatrix(op->intermediate, first, rows, i * lora_rank, lora_rank),
                .d.y = submatrix(d->y, first, rows, column, part->weight.outputs),
                .d.intermediate = submatrix(d->intermediate, first, rows, i * lora_rank, lora_rank),
                .d.x = tensor_rows(d->x, first, rows),
                .d.accumulates = d->accumulates || i > 0,
            };
            p.weight.data = (const char *)p.weight.data + (size_t)expert * p.weight.expert_stride;
            compute(&p);
        }
    }
}

/* Returns the workspace as a tensor of permuted rows. It stands in for y if the op combines, and for x if not. */
static struct tensor permuted_workspace(const struct linear *op)
{
    int outputs = 0;
    for (int i = 0; i < op->part_count; i++)
        outputs += op->parts[i].weight.outputs;
    int width = op->combines ? outputs : op->parts[0].weight.inputs;
    return (struct tensor){op->workspace, DTYPE_F32, routing_max_permuted_rows(op->routing), width, (size_t)width};
}

static size_t workspace(const struct device *device, const struct linear *op, bool backward)
{
    (void)device, (void)backward;
    return op->routing ? tensor_extent(permuted_workspace(op)) : 0;
}

/* Copies `rows` to their permuted rows in the workspace, and returns those. */
static struct tensor dispatch(struct cpu *cpu, const struct linear *op, struct tensor rows)
{
    routing_dispatch(cpu, op->routing, rows, permuted_workspace(op));
    return permuted_workspace(op);
}

static void forward(struct device *device, const struct linear *op)
{
    struct cpu *cpu = cpu_of(device);
    struct linear permuted = *op;
    bool combines_y = op->combines && op->y.data;
    if (combines_y)
        permuted.y = permuted_workspace(op);
    if (op->routing && !op->combines)
        permuted.x = dispatch(cpu, op, op->x);
    for_projections(cpu, &permuted, &(struct linear_gradients){0}, op->x.rows, project);
    if (combines_y)
        routing_combine(cpu, op->routing, permuted.y, op->accumulates, op->y);
    if (op->activation.hidden.data)
        activation_forward(cpu, &op->activation, op->y);
}

static void backward(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    struct cpu *cpu = cpu_of(device);
    struct linear_gradients permuted = *d;
    bool combines_dx = op->routing && !op->combines && d->x.data;
    if (op->combines)
        permuted.y = dispatch(cpu, op, d->y);
    if (combines_dx)
        permuted = (struct linear_gradients){d->y, d->intermediate, permuted_workspace(op)};
    for_projections(cpu, op, &permuted, d->y.rows, project_backward);
    if (combines_dx)
        routing_combine(cpu, op->routing, permuted.x, d->accumulates, d->x);
}

static void lora_gradients(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    struct cpu *cpu = cpu_of(device);
    struct linear permuted = *op;
    struct linear_gradients dpermuted = *d;
    if (op->spans.count == 0)
        return;
    if (op->combines)
        dpermuted.y = dispatch(cpu, op, d->y);
    else if (op->routing)
        permuted.x = dispatch(cpu, op, op->x);
    for_projections(cpu, &permuted, &dpermuted, d->y.rows, add_gradients);
}

void linear_install(struct device *device)
{
    device->linear.workspace = workspace;
    device->linear.forward = forward;
    device->linear.backward = backward;
    device->linear.lora_gradients = lora_gradients;
    routing_install(device);
    activation_install(device);
}
