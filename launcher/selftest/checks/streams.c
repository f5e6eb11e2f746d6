/* Checks of gated residual streams. */
#include "launcher/selftest/checks/formula.h"

/* The inputs are the streams, the branch and the gates. */
static void sum_formula(const struct evaluation *e)
{
    const struct residual *sum = e->context;
    size_t size = sum->branch.width, count = sum->gates.width;
    for (size_t i = 0; i < (size_t)sum->branch.rows * count * size; i++)
        e->out[i] = e->in[0][i] + 2 * formula_sigmoid(e->in[2][i / size] / (double)count) *
                                      e->in[1][i / size / count * size + i % size];
}

/* The input is `down`. */
static void activation_formula(const struct evaluation *e)
{
    const struct stream_read *op = e->context;
    for (size_t i = 0; i < (size_t)op->down.rows * op->down.width; i++)
        e->out[i] = e->in[0][i] / op->count * formula_sigmoid(e->in[0][i] / op->count);
}

/* The inputs are x and `up`. A row of the output is `normed`, followed by y. */
static void read_formula(const struct evaluation *e)
{
    const struct stream_read *op = e->context;
    size_t width = op->x.width, size = op->y.width;
    for (size_t row = 0; row < (size_t)op->y.rows; row++) {
        const double *x = e->in[0] + (op->index ? (size_t)op->index[row] : row) * width;
        double *normed = e->out + row * (width + size), *y = normed + width;
        for (size_t first = 0; first < width; first += size)
            formula_rms_norm(x + first, size, op->weight + first, op->epsilon, normed + first);
        for (size_t i = 0; i < width; i++)
            y[i % size] += formula_sigmoid(e->in[1][row * width + i]) * normed[i] / op->count;
    }
}

static struct stream_read make_read(struct harness *h, int rows, int count, int size, int bottleneck)
{
    struct stream_read op = {count, harness_scaled(h, rows, count * size, 2), .epsilon = 0.1F};
    op.weight = harness_floats(h, (size_t)op.x.width);
    op.normed = harness_activations(h, rows, op.x.width);
    op.up = harness_activations(h, rows, op.x.width);
    op.down = harness_scaled(h, rows, bottleneck, 8);
    op.bottleneck = harness_activations(h, rows, bottleneck);
    op.y = harness_activations(h, rows, size);
    return op;
}

/* Normalizing the sum again, as a backward pass does, must give the same bits, and so must a sum in place. */
static void run_sum(struct harness *h, struct stream_read op)
{
    struct device *device = h->device;
    int rows = op.x.rows;
    struct residual sum = {harness_tensor(h, DTYPE_F32, rows, op.x.width)};
    sum.branch = harness_activations(h, rows, op.y.width);
    sum.gates = tensor_columns(harness_scaled(h, rows, op.count + 8, 8), 8, op.count);
    struct tensor dsum = harness_tensor(h, DTYPE_F32, rows, op.x.width), normed = op.normed;
    struct tensor dbranch = harness_activations(h, rows, op.y.width), dgates = harness_activations(h, rows, op.count);
    device->streams.norm(device, &sum, &op);
    device->streams.sum_backward(device, &sum, dsum, dbranch, dgates);
    harness_record(h, op.x, FP32);
    harness_record(h, dbranch, ACTIVATIONS);
    harness_record(h, dgates, ACTIVATIONS);
    formula_check(h, &(struct formula){
                         sum_formula, &sum, op.x, dsum, {{sum.stream}, {sum.branch, dbranch}, {sum.gates, dgates}}});

    op.normed = harness_activations(h, rows, op.x.width);
    device->streams.norm(device, &(struct residual){0}, &op);
    harness_same_bits(h, op.normed, normed);
    device->streams.norm(device, &sum, &(struct stream_read){op.count, sum.stream});
    harness_same_bits(h, sum.stream, op.x);

    /* The first sum repeats the embedding in every stream. */
    device->streams.norm(device, &(struct residual){.branch = sum.branch}, &op);
    harness_record(h, op.x, EXACT);
    formula_expect(h, tensor_columns(op.x, op.x.width - op.y.width, op.y.width), sum.branch, EXACT);
}

static void run_activation(struct harness *h, struct stream_read op)
{
    struct tensor out = op.bottleneck, ddown = harness_activations(h, out.rows, out.width);
    h->device->streams.activate(h->device, &op);
    op.bottleneck = harness_activations(h, out.rows, out.width);
    h->device->streams.activate_backward(h->device, &op, ddown);
    harness_record(h, out, ACTIVATIONS);
    harness_record(h, ddown, ACTIVATIONS);
    formula_check(h, &(struct formula){activation_formula, &op, out, op.bottleneck, {{op.down, ddown}}});
}

/* The last row must get the same bits alone. */
static void compare_last_row(struct harness *h, struct stream_read op)
{
    int last = op.y.rows - 1;
    struct tensor expected = tensor_rows(op.y, last, 1);
    op.x = op.index ? op.x : tensor_rows(op.x, last, 1);
    op.index = op.index ? op.index + last : NULL;
    op.up = tensor_rows(op.up, last, 1);
    op.normed = harness_activations(h, 1, op.x.width);
    op.y = harness_activations(h, 1, op.y.width);
    h->device->streams.norm(h->device, &(struct residual){0}, &op);
    h->device->streams.mix(h->device, &op);
    harness_same_bits(h, op.y, expected);
}

/* `normed` and y lie side by side, and so do their gradients. That of `normed` stands for the projections' part. */
static void run_read(struct harness *h, struct stream_read op, int rows)
{
    struct device *device = h->device;
    int width = op.x.width, size = op.y.width;
    struct tensor out = harness_activations(h, rows, width + size), dout = harness_activations(h, rows, width + size);
    struct tensor dx = harness_tensor(h, DTYPE_F32, op.x.rows, width), dy = tensor_columns(dout, width, size);
    op.up = tensor_rows(op.up, 0, rows);
    op.normed = tensor_columns(out, 0, width);
    op.y = tensor_columns(out, width, size);
    struct formula formula = {
        read_formula, &op, .dout = formula_save(h, dout), {{op.x, dx, formula_save(h, dx)}, {op.up, op.normed}}};
    struct stream_read backward = op;
    backward.normed = tensor_columns(dout, 0, width);
    while (harness_repeat(h, (double)(4 * tensor_bytes(op.x) + 8 * tensor_bytes(op.up)))) {
        device->streams.norm(device, &(struct residual){0}, &op);
        device->streams.mix(device, &op);
        formula.out = formula_save(h, out);
        device->streams.mix_backward(device, &op, dy);
        device->streams.norm_backward(device, &backward, dy, dx);
    }
    compare_last_row(h, op);
    harness_record(h, op.y, ACTIVATIONS);
    harness_record(h, op.normed, ACTIVATIONS);
    harness_record(h, dx, FP32);
    formula_check(h, &formula);
}

static void run_streams(struct harness *h, int rows, int count, int size, int bottleneck)
{
    struct stream_read op = make_read(h, rows, count, size, bottleneck);
    run_read(h, op, rows);
    run_activation(h, op);
    run_sum(h, op);
}

static void check_streams(struct harness *h)
{
    if (h->large) {
        run_streams(h, h->large, 4, CEIL_DIV(h->large, 4), 320);
        return;
    }
    run_streams(h, 3, 3, 301, 21);
    run_streams(h, 2, MAX_STREAMS, 5, 1);

    /* The output layer reads some rows, in another order. */
    struct stream_read op = make_read(h, 5, 2, 18, 1);
    op.index = harness_upload(h, (int32_t[]){4, 1}, 2, sizeof(int32_t));
    run_read(h, op, 2);
}

static void check_streams_aligned(struct harness *h)
{
    run_streams(h, 4, 4, 2560, 320);
}

const struct check stream_checks[] = {
    {"streams", check_streams, ALL_SHAPES, "B"},
    {"streams-aligned", check_streams_aligned},
    {0},
};
