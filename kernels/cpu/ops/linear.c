/* Projections: a frozen matrix, and LoRA factors for spans of rows. A group is computed one part and one expert at a
 * time. With a routing, the side that has the batch's rows is copied to its places in the workspace, or added up from
 * there. */
#include "kernels/cpu/ops/linear.h"

#include "kernels/cpu/ops/dots.h"
#include "kernels/cpu/ops/product.h"

/* The rows of a projection that share an adapter. */
struct span {
    size_t first_row, rows, rank;
    float scale;
    struct lora lora;
};

/* One part for one expert, with the rows and columns that are its own. Tensors that are not needed are left out. */
struct projection {
    struct cpu *cpu;
    struct matrix weight;
    const float *bias;
    const struct span *spans;
    size_t span_count;
    struct tensor x, y, intermediate;
    struct linear_gradients d;
};

/* low = scale wide factor' */
static void shrink(struct cpu *cpu, const struct span *span, const struct factor *factor, struct tensor wide,
                   struct tensor intermediate)
{
    dots_run(cpu, &(struct dots){
                      .rows = span->rows,
                      .columns = span->rank,
                      .depth = (size_t)wide.width,
                      .a = tensor_floats(wide, span->first_row),
                      .a_stride = wide.stride,
                      .b = factor->values,
                      .b_stride = factor->stride,
                      .scale = span->scale,
                      .c = tensor_floats(intermediate, span->first_row),
                      .c_stride = intermediate.stride,
                  });
}

/* low factor, to be added to the span's rows */
static struct addend expansion(const struct span *span, const struct factor *factor, struct tensor intermediate)
{
    return (struct addend){span->first_row, span->rows, span->rank,
                           left_rows(tensor_floats(intermediate, span->first_row), intermediate.stride),
                           right_rows(factor->values, factor->stride)};
}

/* factor's gradient += low' wide */
static void add_gradient(struct cpu *cpu, const struct span *span, const struct factor *factor,
                         struct tensor intermediate, struct tensor wide)
{
    if (factor->gradient)
        product_run(cpu, &(struct product){
                             .rows = span->rank,
                             .columns = (size_t)wide.width,
                             .depth = span->rows,
                             .a = left_transposed(tensor_floats(intermediate, span->first_row), intermediate.stride),
                             .b = right_rows(tensor_floats(wide, span->first_row), wide.stride),
                             .c = factor->gradient,
                             .c_stride = factor->stride,
                             .mode = PRODUCT_ADD,
                         });
}

static void bias_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct projection *p = context;
    for (size_t row = begin; row < end; row++)
        row_add(tensor_floats(p->y, row), p->bias, (size_t)p->y.width, tensor_floats(p->y, row));
}

static struct right right_weight(const struct matrix *weight)
{
    return right_panels(weight->data, weight->dtype, (size_t)weight->inputs);
}

static void project(const struct projection *p)
{
    struct addend addends[p->span_count + 1];
    for (size_t i = 0; i < p->span_count; i++) {
        shrink(p->cpu, &p->spans[i], &p->spans[i].lora.a, p->x, p->intermediate);
        addends[i] = expansion(&p->spans[i], &p->spans[i].lora.b, p->intermediate);
    }
    if (!p->y.data)
        return;
    product_run(p->cpu, &(struct product){
                            .rows = (size_t)p->x.rows,
                            .columns = (size_t)p->weight.outputs,
                            .depth = (size_t)p->weight.inputs,
                            .a = left_rows(p->x.data, p->x.stride),
                            .b = right_weight(&p->weight),
                            .c = p->y.data,
                            .c_stride = p->y.stride,
                            .addends = addends,
                            .addend_count = p->span_count,
                        });
    if (p->bias)
        thread_pool_run(p->cpu->pool, (size_t)p->y.rows, rows_per_task((size_t)p->y.width), bias_task, p);
}

static void project_backward(const struct projection *p)
{
    struct addend addends[p->span_count + 1];
    for (size_t i = 0; i < p->span_count; i++) {
        shrink(p->cpu, &p->spans[i], &p->spans[i].lora.b, p->d.y, p->d.intermediate);
        addends[i] = expansion(&p->spans[i], &p->spans[i].lora.a, p->d.intermediate);
    }
    if (p->d.x.data)
        product_run(p->cpu, &(struct product){
                                .rows = (size_t)p->d.y.rows,
                                .columns = (size_t)p->weight.inputs,
                                .depth = (size_t)p->weight.outputs,
                                .a = left_rows(p->d.y.data, p->d.y.stride),
                                .b = right_transposed(right_weight(&p->weight)),
                                .c = p->d.x.data,
                                .c_stride = p->d.x.stride,
                                .mode = p->d.accumulates ? PRODUCT_ADD : PRODUCT_SET,
                                .addends = addends,
                                .addend_count = p->span_count,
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

/* Where a row of the batch, or else the next that the expert has, comes among the expert's rows. */
static size_t expert_row(const struct linear *op, int expert, int row)
{
    return (size_t)(op->routing ? routing_find(op->routing, expert, row) - op->routing->starts[expert] : row);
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

static struct tensor window(struct tensor tensor, int first_row, int rows, int first_column, int columns)
{
    return tensor_columns(tensor_rows(tensor, first_row, rows), first_column, columns);
}

/* With a routing, the tensors that `step` uses have a row for each place. */
static void for_projections(struct cpu *cpu, const struct linear *op, const struct linear_gradients *d, int batch_rows,
                            void (*step)(const struct projection *p))
{
    const struct routing *routing = op->routing;
    struct span spans[op->spans.count + 1];
    for (int i = 0, column = 0, rank = op->spans.rank; i < op->part_count; column += op->parts[i++].weight.outputs) {
        const struct linear_part *part = &op->parts[i];
        for (int expert = 0; expert < (routing ? routing->count : 1); expert++) {
            int first = routing ? routing->starts[expert] : 0;
            int rows = routing ? routing->starts[expert + 1] - first : batch_rows;
            if (rows == 0)
                continue;
            struct projection p = {
                .cpu = cpu,
                .weight = part->weight,
                .bias = part->bias,
                .spans = spans,
                .span_count = list_spans(op, part, expert, spans),
                .x = tensor_rows(op->x, first, rows),
                .y = window(op->y, first, rows, column, part->weight.outputs),
                .intermediate = window(op->intermediate, first, rows, i * rank, rank),
                .d.y = window(d->y, first, rows, column, part->weight.outputs),
                .d.intermediate = window(d->intermediate, first, rows, i * rank, rank),
                .d.x = tensor_rows(d->x, first, rows),
                .d.accumulates = d->accumulates || i > 0,
            };
            p.weight.data = (const char *)p.weight.data + (size_t)expert * p.weight.expert_stride;
            step(&p);
        }
    }
}

/* The workspace, as a row for each place on the side that has the batch's rows. */
static struct tensor grouped_of(const struct linear *op)
{
    int outputs = 0;
    for (int i = 0; i < op->part_count; i++)
        outputs += op->parts[i].weight.outputs;
    int width = op->combines ? outputs : op->parts[0].weight.inputs;
    return (struct tensor){op->workspace, DTYPE_F32, routing_permuted_rows(op->routing), width, (size_t)width};
}

static size_t workspace(const struct device *device, const struct linear *op, bool backward)
{
    (void)device, (void)backward;
    return op->routing ? tensor_extent(grouped_of(op)) : 0;
}

static struct tensor dispatched(struct cpu *cpu, const struct linear *op, struct tensor rows)
{
    routing_dispatch(cpu, op->routing, rows, grouped_of(op));
    return grouped_of(op);
}

static void forward(struct device *device, const struct linear *op)
{
    struct cpu *cpu = cpu_of(device);
    struct linear grouped = *op;
    bool combines_y = op->combines && op->y.data;
    if (combines_y)
        grouped.y = grouped_of(op);
    if (op->routing && !op->combines)
        grouped.x = dispatched(cpu, op, op->x);
    for_projections(cpu, &grouped, &(struct linear_gradients){0}, op->x.rows, project);
    if (combines_y)
        routing_combine(cpu, op->routing, grouped.y, op->accumulates, op->y);
    if (op->activation.hidden.data)
        swiglu_forward(cpu, &op->activation, op->y);
}

static void backward(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    struct cpu *cpu = cpu_of(device);
    struct linear_gradients grouped = *d;
    bool combines_dx = op->routing && !op->combines && d->x.data;
    if (op->combines)
        grouped.y = dispatched(cpu, op, d->y);
    if (combines_dx)
        grouped = (struct linear_gradients){d->y, d->intermediate, grouped_of(op)};
    for_projections(cpu, op, &grouped, d->y.rows, project_backward);
    if (combines_dx)
        routing_combine(cpu, op->routing, grouped.x, d->accumulates, d->x);
}

static void lora_gradients(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    struct cpu *cpu = cpu_of(device);
    struct linear grouped = *op;
    struct linear_gradients dgrouped = *d;
    if (op->spans.count == 0)
        return;
    if (op->combines)
        dgrouped.y = dispatched(cpu, op, d->y);
    else if (op->routing)
        grouped.x = dispatched(cpu, op, op->x);
    for_projections(cpu, &grouped, &dgrouped, d->y.rows, add_gradients);
}

void linear_install(struct device *device)
{
    device->linear.workspace = workspace;
    device->linear.forward = forward;
    device->linear.backward = backward;
    device->linear.lora_gradients = lora_gradients;
    routing_install(device);
    swiglu_install(device);
}
