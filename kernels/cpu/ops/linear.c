/* Projections: a frozen matrix, and LoRA factors for spans of rows. */
#include "kernels/cpu/ops/dots.h"
#include "kernels/cpu/ops/product.h"

static struct right right_weight(const struct matrix *weight)
{
    return right_panels(weight->data, weight->dtype, (size_t)weight->inputs);
}

/* The three products that a factor takes part in. `wide` is [rows][width] and `low` is [rows][low_stride], both
 * for the whole batch. */
struct span_view {
    struct cpu *cpu;
    size_t first_row, rows, rank, low_stride;
    float scale;
};

static struct span_view view_span(struct device *device, const struct linear *op, const struct lora_span *span)
{
    return (struct span_view){cpu_of(device),     (size_t)span->first_row, (size_t)span->rows,
                              (size_t)span->rank, (size_t)op->low_stride,  span->scale};
}

/* low = scale wide factor' */
static void narrow(const struct span_view *span, const struct factor *factor, const float *wide, size_t width,
                   float *low)
{
    dots_run(span->cpu, &(struct dots){
                            .rows = span->rows,
                            .columns = span->rank,
                            .depth = width,
                            .a = wide + span->first_row * width,
                            .b = factor->values,
                            .b_stride = factor->stride,
                            .scale = span->scale,
                            .c = low + span->first_row * span->low_stride,
                            .c_stride = span->low_stride,
                        });
}

/* low factor, to be added to the span's rows */
static struct addend widening(const struct span_view *span, const struct factor *factor, const float *low)
{
    return (struct addend){span->first_row, span->rows, span->rank,
                           left_rows(low + span->first_row * span->low_stride, span->low_stride),
                           right_rows(factor->values, factor->stride)};
}

/* factor's gradient += low' wide */
static void add_gradient(const struct span_view *span, const struct factor *factor, const float *low, const float *wide,
                         size_t width)
{
    product_run(span->cpu, &(struct product){
                               .rows = span->rank,
                               .columns = width,
                               .depth = span->rows,
                               .a = left_transposed(low + span->first_row * span->low_stride, span->low_stride),
                               .b = right_rows(wide + span->first_row * width, width),
                               .c = factor->gradient,
                               .c_stride = factor->stride,
                               .mode = PRODUCT_ADD,
                           });
}

struct bias_job {
    const float *bias;
    float *y;
    size_t width;
};

static void bias_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct bias_job *job = context;
    for (size_t row = begin; row < end; row++)
        row_add(job->y + row * job->width, job->bias, job->width, job->y + row * job->width);
}

static void project(struct device *device, const struct linear *op, float *y)
{
    size_t rows = (size_t)op->rows, inputs = (size_t)op->weight->inputs, outputs = (size_t)op->weight->outputs;
    struct addend addends[op->span_count + 1];
    for (int i = 0; i < op->span_count; i++) {
        struct span_view span = view_span(device, op, &op->spans[i]);
        narrow(&span, &op->spans[i].a, op->x, inputs, op->low);
        addends[i] = widening(&span, &op->spans[i].b, op->low);
    }
    product_run(cpu_of(device), &(struct product){
                                    .rows = rows,
                                    .columns = outputs,
                                    .depth = inputs,
                                    .a = left_rows(op->x, inputs),
                                    .b = right_weight(op->weight),
                                    .c = y,
                                    .c_stride = outputs,
                                    .addends = addends,
                                    .addend_count = (size_t)op->span_count,
                                });
    if (op->bias)
        pool_run(cpu_of(device)->pool, rows, rows_per_task(outputs), bias_task,
                 &(struct bias_job){op->bias, y, outputs});
}

static void project_backward(struct device *device, const struct linear *op, const float *dy, float *dlow, float *dx,
                             bool accumulate)
{
    size_t inputs = (size_t)op->weight->inputs, outputs = (size_t)op->weight->outputs;
    struct addend addends[op->span_count + 1];
    for (int i = 0; i < op->span_count; i++) {
        struct span_view span = view_span(device, op, &op->spans[i]);
        narrow(&span, &op->spans[i].b, dy, outputs, dlow);
        add_gradient(&span, &op->spans[i].b, op->low, dy, outputs);
        add_gradient(&span, &op->spans[i].a, dlow, op->x, inputs);
        addends[i] = widening(&span, &op->spans[i].a, dlow);
    }
    if (dx)
        product_run(cpu_of(device), &(struct product){
                                        .rows = (size_t)op->rows,
                                        .columns = inputs,
                                        .depth = outputs,
                                        .a = left_rows(dy, outputs),
                                        .b = right_transposed(right_weight(op->weight)),
                                        .c = dx,
                                        .c_stride = inputs,
                                        .mode = accumulate ? PRODUCT_ADD : PRODUCT_SET,
                                        .addends = addends,
                                        .addend_count = (size_t)op->span_count,
                                    });
}

/* One expert's part of a grouped projection, as a projection of its own. */
struct expert_view {
    struct linear op;
    struct matrix weight;
    size_t first_place;
};

static struct factor factor_of_expert(struct factor factor, size_t expert)
{
    factor.values += expert * factor.expert_stride;
    factor.gradient = factor.gradient ? factor.gradient + expert * factor.expert_stride : NULL;
    return factor;
}

static void view_expert(const struct linear *op, size_t expert, struct lora_span *spans, struct expert_view *view)
{
    const int *starts = op->routing->starts + expert * ((size_t)op->rows + 1);
    *view = (struct expert_view){*op, *op->weight, (size_t)starts[0]};
    view->weight.data = (const char *)op->weight->data + expert * op->weight->expert_stride;
    view->op.weight = &view->weight;
    view->op.rows = starts[op->rows] - starts[0];
    view->op.x += view->first_place * (size_t)op->weight->inputs;
    view->op.low += view->first_place * (size_t)op->low_stride;
    view->op.spans = spans;
    view->op.span_count = 0;
    for (const struct lora_span *span = op->spans; span < op->spans + op->span_count; span++) {
        int first = starts[span->first_row], rows = starts[span->first_row + span->rows] - first;
        if (rows > 0)
            spans[view->op.span_count++] = (struct lora_span){first - starts[0],
                                                              rows,
                                                              span->rank,
                                                              span->scale,
                                                              factor_of_expert(span->a, expert),
                                                              factor_of_expert(span->b, expert)};
    }
}

static void linear(struct device *device, const struct linear *op, float *y)
{
    if (!op->routing)
        project(device, op, y);
    for (int expert = 0; op->routing && expert < op->routing->count; expert++) {
        struct lora_span spans[op->span_count + 1];
        struct expert_view view;
        view_expert(op, (size_t)expert, spans, &view);
        project(device, &view.op, y + view.first_place * (size_t)op->weight->outputs);
    }
}

static void linear_backward(struct device *device, const struct linear *op, const float *dy, float *dlow, float *dx,
                            bool accumulate)
{
    if (!op->routing)
        project_backward(device, op, dy, dlow, dx, accumulate);
    for (int expert = 0; op->routing && expert < op->routing->count; expert++) {
        struct lora_span spans[op->span_count + 1];
        struct expert_view view;
        view_expert(op, (size_t)expert, spans, &view);
        project_backward(device, &view.op, dy + view.first_place * (size_t)op->weight->outputs, dlow,
                         dx ? dx + view.first_place * (size_t)op->weight->inputs : NULL, accumulate);
    }
}

struct embed_job {
    const struct matrix *table;
    const int32_t *tokens;
    int first;
    float *out;
};

static void embed_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct embed_job *job = context;
    const struct matrix *table = job->table;
    size_t width = (size_t)table->inputs;
    for (size_t i = begin; i < end; i++) {
        float *out = job->out + i * width;
        int row = job->tokens[i] - job->first;
        if (row < 0 || row >= table->outputs) {
            memset(out, 0, width * sizeof *out);
            continue;
        }
        size_t start = (size_t)row / LANES * width * LANES + (size_t)row % LANES;
        for (size_t k = 0; k < width; k++)
            out[k] = dtype_read(table->dtype, table->data, start + k * LANES);
    }
}

static void embed(struct device *device, const struct matrix *table, const int32_t *tokens, int rows, int first,
                  float *out)
{
    pool_run(cpu_of(device)->pool, (size_t)rows, 4, embed_task, &(struct embed_job){table, tokens, first, out});
}

void linear_install(struct device *device)
{
    device->embed = embed;
    device->linear = linear;
    device->linear_backward = linear_backward;
}
