/* Checks of the operations of a vision transformer: patches, position embeddings, LayerNorm, the ungated GELUs, RoPE's
 * angles for positions with several coordinates, and bidirectional attention. */
#include "launcher/selftest/checks/attention.h"

/* Returns the patches in their order, as indexes into the row-major grid. */
static const int *patch_order(struct harness *h, struct patch_grid grid)
{
    int *order = harness_host(h, (size_t)grid.rows * (size_t)grid.columns, sizeof *order), *next = order;
    for (int top = 0; top < grid.rows; top += grid.merge)
        for (int left = 0; left < grid.columns; left += grid.merge)
            for (int row = top; row < top + grid.merge; row++)
                for (int column = left; column < left + grid.merge; column++)
                    *next++ = row * grid.columns + column;
    return order;
}

static void patches_formula(const struct evaluation *e)
{
    const struct patches *op = e->context;
    const int *order = patch_order(e->h, op->grid) + op->first;
    double *out = e->out;
    for (int row = 0; row < op->out.rows; row++) {
        int top = order[row] / op->grid.columns * op->size, left = order[row] % op->grid.columns * op->size;
        for (int plane = 0; plane < PIXEL_CHANNELS * op->frames; plane++) {
            int channel = plane / op->frames;
            for (int y = top; y < top + op->size; y++)
                for (int x = left; x < left + op->size; x++)
                    *out++ = (op->pixels[(y * op->grid.columns * op->size + x) * PIXEL_CHANNELS + channel] -
                              (double)op->means[channel]) /
                             op->deviations[channel];
        }
    }
}

/* Cuts out the patches from `first` on. */
static void run_patches(struct harness *h, struct patch_grid grid, int first, int size, int frames)
{
    size_t bytes = (size_t)grid.rows * (size_t)grid.columns * (size_t)size * (size_t)size * PIXEL_CHANNELS;
    uint8_t *pixels = harness_host(h, bytes, 1);
    for (size_t i = 0; i < bytes; i++)
        pixels[i] = (uint8_t)(128 * (1 + harness_random(h)));
    struct patches op = {
        harness_upload(h, pixels, bytes, 1), grid, first, size, frames, {122.5F, 116, 104}, {68, 66.5F, 70}};
    op.out = harness_blank(h, h->device->activations, grid.rows * grid.columns - first,
                           PIXEL_CHANNELS * frames * size * size);
    h->device->vision.patches(h->device, &op);
    harness_record(h, op.out, ACTIVATIONS);
    formula_check(h, &(struct formula){patches_formula, &op, op.out});
}

/* Returns the weight of one of the table's rows for one of the image's `count` rows, or likewise for columns. */
static double hat_function(int side, int in_table, int count, int in_image)
{
    return fmax(0, 1 - fabs(in_table - (double)in_image * (side - 1) / MAX(count - 1, 1)));
}

static void position_embeddings_formula(const struct evaluation *e)
{
    const struct position_embeddings *op = e->context;
    const int *order = patch_order(e->h, op->grid);
    size_t width = op->out.width;
    for (size_t row = 0; row < (size_t)op->out.rows; row++) {
        for (int entry = 0; entry < op->side * op->side; entry++) {
            double weight = hat_function(op->side, entry / op->side, op->grid.rows, order[row] / op->grid.columns) *
                            hat_function(op->side, entry % op->side, op->grid.columns, order[row] % op->grid.columns);
            for (size_t i = 0; i < width; i++)
                e->out[row * width + i] += weight * op->table[entry * width + i];
        }
    }
}

static void run_position_embeddings(struct harness *h, struct patch_grid grid, int side, int width)
{
    struct position_embeddings op = {harness_floats(h, (size_t)side * (size_t)side * (size_t)width), side, grid,
                                     harness_blank(h, DTYPE_F32, grid.rows * grid.columns, width)};
    h->device->vision.position_embeddings(h->device, &op);
    harness_record(h, op.out, FP32);
    formula_check(h, &(struct formula){position_embeddings_formula, &op, op.out});
}

static void angles_formula(const struct evaluation *e)
{
    const struct rope_angles *op = e->context;
    size_t half = op->angles.width / 2;
    for (size_t row = 0; row < (size_t)op->angles.rows; row++) {
        for (size_t i = 0; i < half; i++) {
            double angle = (float)op->positions[row * ROPE_AXES + op->axes[i]] * op->frequencies[i];
            e->out[2 * row * half + i] = op->scale * cos(angle);
            e->out[(2 * row + 1) * half + i] = op->scale * sin(angle);
        }
    }
}

/* A position whose coordinates are equal, as a text token's are, must get the bits of a position that is one number. */
static void run_angles(struct harness *h)
{
    static const int32_t axes[] = {0, 1, 2, 2, 1, 0, 1};
    static const int32_t positions[][ROPE_AXES] = {{70001, 70001, 70001}, {0, 5, 9}, {40, 3, 1000}, {7, 260000, 0}};
    struct rope_angles op = {harness_upload(h, positions, 1, sizeof positions), harness_floats(h, COUNT_OF(axes)),
                             1.25F, harness_blank(h, DTYPE_F32, COUNT_OF(positions), 2 * COUNT_OF(axes)),
                             harness_upload(h, axes, 1, sizeof axes)};
    struct rope_angles text = {op.positions, op.frequencies, op.scale, harness_blank(h, DTYPE_F32, 1, op.angles.width)};
    h->device->attention.rope_angles(h->device, &op);
    h->device->attention.rope_angles(h->device, &text);
    harness_record(h, op.angles, FP32);
    harness_same_bits(h, text.angles, op.angles);
    formula_check(h, &(struct formula){angles_formula, &op, op.angles});
}

static void check_vision_inputs(struct harness *h)
{
    run_patches(h, (struct patch_grid){4, 6, 2}, 5, 3, 2);
    run_patches(h, (struct patch_grid){6, 3, 3}, 0, 4, 1);
    run_patches(h, (struct patch_grid){1, 2, 1}, 1, 1, 3);
    run_position_embeddings(h, (struct patch_grid){4, 10, 2}, 5, 21);
    run_position_embeddings(h, (struct patch_grid){1, 3, 1}, 7, 36);
    run_position_embeddings(h, (struct patch_grid){3, 3, 3}, 1, 4);
    run_angles(h);
}

/* The inputs are x and the branch. */
static void layer_norm_formula(const struct evaluation *e)
{
    const struct layer_norm *op = e->context;
    size_t width = op->y.width;
    for (size_t first = 0; first < (size_t)op->y.rows * width; first += width) {
        double *y = e->out + first, mean = 0;
        for (size_t i = 0; i < width; i++) {
            y[i] = e->in[0][first + i] + e->in[1][first + i];
            mean += y[i] / (double)width;
        }
        for (size_t i = 0; i < width; i++)
            y[i] -= mean;
        formula_rms_norm(y, width, op->weight, op->epsilon, y);
        for (size_t i = 0; i < width; i++)
            y[i] += op->bias[i];
    }
}

/* Returns a tensor whose rows have a mean that is large beside their deviation. */
static struct tensor off_center(struct harness *h, int rows, int width)
{
    struct tensor x = {NULL, DTYPE_F32, rows, width, h->stride(width)};
    x.data = memset(harness_host(h, tensor_extent(x), 1), 0xff, tensor_extent(x));
    for (size_t row = 0; row < (size_t)rows; row++)
        for (int i = 0; i < width; i++)
            tensor_floats(x, row)[i] = 12 + harness_random(h);
    x.data = harness_upload(h, x.data, tensor_extent(x), 1);
    return x;
}

/* Returns a view of every second row, from `first` on. */
static struct tensor every_second_row(struct tensor tensor, int first)
{
    tensor = tensor_rows(tensor, first, tensor.rows / 2);
    tensor.stride *= 2;
    return tensor;
}

/* The op runs in place, and then as the merger calls it: each pair of rows goes side by side into one row of y. */
static void run_layer_norm(struct harness *h, int rows, int width)
{
    struct tensor x = off_center(h, rows, width), branch = harness_activations(h, rows, width);
    struct layer_norm op = {harness_copy(h, x, 0), harness_copy(h, branch, 0),
                            .weight = harness_floats(h, (size_t)width)};
    op.bias = harness_floats(h, (size_t)width);
    op.epsilon = 0.1F;
    op.y = op.branch;
    while (harness_repeat(h, 2.0 * (double)(tensor_bytes(op.x) + tensor_bytes(op.y))))
        h->device->vision.layer_norm(h->device, &op);
    harness_record(h, op.x, FP32);
    harness_record(h, op.y, ACTIVATIONS);
    formula_check(h, &(struct formula){layer_norm_formula, &op, op.y, .inputs = {{x}, {branch}}});

    struct tensor merged = harness_blank(h, branch.dtype, rows / 2, 2 * width);
    for (int i = 0; !h->large && i < 2; i++) {
        struct layer_norm part = {every_second_row(x, i),
                                  every_second_row(branch, i),
                                  tensor_columns(merged, i * width, width),
                                  op.weight,
                                  op.bias,
                                  op.epsilon};
        h->device->vision.layer_norm(h->device, &part);
        harness_same_bits(h, part.x, every_second_row(op.x, i));
        harness_same_bits(h, part.y, every_second_row(op.y, i));
    }
}

static void check_layer_norm(struct harness *h)
{
    if (h->large) {
        run_layer_norm(h, 4 * h->large, 1152);
        return;
    }
    run_layer_norm(h, 4, 301);
    run_layer_norm(h, 2, 2076);
    run_layer_norm(h, 6, 12);
}

/* The input is y. */
static void gelu_formula(const struct evaluation *e)
{
    const struct activation *op = e->context;
    for (size_t i = 0; i < (size_t)op->hidden.rows * op->hidden.width; i++) {
        double x = e->in[0][i], cubic = sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
        e->out[i] = x / 2 * (1 + (op->function.kind == ACTIVATION_GELU ? erf(x / sqrt(2)) : tanh(cubic)));
    }
}

/* Returns a projection with a bias and a GELU, which keeps y. */
static struct linear make_projection(struct harness *h, enum activation_kind kind, int rows, int inputs, int outputs)
{
    struct linear op = {{{{NULL, DTYPE_BF16, outputs, inputs}, harness_floats(h, (size_t)outputs), -1}}, 1};
    struct tensor plain;
    struct error err;
    harness_matrices(h, &op.parts[0].weight, &plain, 1, 1);
    op.x = harness_activations(h, rows, inputs);
    op.y = harness_blank(h, op.x.dtype, rows, outputs);
    op.activation = (struct activation){{kind}, harness_blank(h, op.x.dtype, rows, outputs)};
    op.keeps_y = true;
    if (h->device->linear.prepare && !h->device->linear.prepare(h->device, &op, &err))
        h->fatal("%s", err.message);
    return op;
}

/* The last rows must get the same bits alone and in place. */
static void run_gelu(struct harness *h, enum activation_kind kind, int rows, int inputs, int outputs)
{
    struct linear op = make_projection(h, kind, rows, inputs, outputs), alone = op;
    h->device->linear.forward(h->device, &op);
    harness_record(h, op.y, ACTIVATIONS);
    harness_record(h, op.activation.hidden, ACTIVATIONS);
    formula_check(h, &(struct formula){gelu_formula, &op.activation, op.activation.hidden, .inputs = {{op.y}}});

    alone.x = tensor_rows(op.x, rows - 2, 2);
    alone.activation.hidden = alone.y = harness_blank(h, op.y.dtype, 2, outputs);
    alone.keeps_y = false;
    h->device->linear.forward(h->device, &alone);
    harness_same_bits(h, alone.y, tensor_rows(op.activation.hidden, rows - 2, 2));
}

static void check_gelu(struct harness *h)
{
    run_gelu(h, ACTIVATION_GELU, 27, 40, 75);
    run_gelu(h, ACTIVATION_GELU_TANH, 27, 40, 75);
}

/* The inputs are a bias that sweeps from -16 to 16. An error may be 3e-7 of the result, or of 1 if that is more. */
static void check_gelu_accuracy(struct harness *h)
{
    enum { COUNT = 4099 };
    for (enum activation_kind kind = ACTIVATION_GELU; kind <= ACTIVATION_GELU_TANH; kind++) {
        struct linear op = make_projection(h, kind, 1, 1, COUNT);
        float *bias = harness_zeros(h, COUNT), *errors = harness_host(h, COUNT, sizeof *errors);
        double *in = harness_host(h, COUNT, sizeof *in), *exact = harness_host(h, COUNT, sizeof *exact);
        for (int i = 0; i < COUNT; i++)
            in[i] = bias[i] = 32 * ((float)i + harness_random(h)) / COUNT - 16;
        op.x.data = harness_zeros(h, 1);
        op.parts[0].bias = bias;
        h->device->linear.forward(h->device, &op);
        gelu_formula(&(struct evaluation){h, &op.activation, {in}, exact});
        for (int i = 0; !h->is_reference && i < COUNT; i++)
            errors[i] = (float)((tensor_floats(op.activation.hidden, 0)[i] - exact[i]) / fmax(1, exact[i]));
        harness_add_result(h, (struct harness_result){errors, COUNT, FORMULA, HARNESS_WHERE, 0.03});
    }
}

/* The input is qkv, after RoPE. */
static void attention_formula(const struct evaluation *e)
{
    const struct attention *op = e->context;
    size_t size = op->heads.size, width = op->qkv.width;
    double *out = e->out;
    for (int row = 0; row < op->out.rows; row++) {
        const struct segment *segment = &op->batch->segments[op->batch->row_segments[row]];
        for (int head = 0; head < op->heads.queries; head++, out += size) {
            const double *query = e->in[0] + row * width + head * size;
            size_t key_column = (op->heads.queries + (op->heads.group_offset + head) / op->heads.group) * size;
            double total = 0, scale = op->scale != 0 ? op->scale : 1 / sqrt((double)size);
            for (int other = segment->first_row; other < segment->first_row + segment->rows; other++) {
                const double *key = e->in[0] + other * width + key_column;
                double weight = exp(scale * formula_dot(query, key, size));
                total += weight;
                for (size_t i = 0; i < size; i++)
                    out[i] += weight * key[op->heads.keys * size + i];
            }
            for (size_t i = 0; i < size; i++)
                out[i] /= total;
        }
    }
}

/* Runs RoPE and attention on a copy of `qkv`. `work` is 0 unless attention is to be timed. */
static struct attention attend(struct harness *h, struct test_layer layer, struct forest images, struct tensor qkv,
                               double work)
{
    struct device *device = h->device;
    struct attention op = attention_make(h, layer, harness_copy(h, qkv, images.padding), images);
    op.bidirectional = true;
    op.logsumexps = NULL;
    op.workspace = harness_nans(h, device->attention.bidirectional_workspace(device, &op.heads));
    if (layer.rope_size > 0)
        device->attention.prepare(device, &op);
    for (bool first = true; work > 0 ? harness_repeat(h, work) : first; first = false)
        device->attention.forward(device, &op);
    op.out.rows = qkv.rows;
    return op;
}

/* The last image must get the same bits alone. */
static void run_images(struct harness *h, struct test_layer layer, struct forest images)
{
    struct segment last = images.segments[images.count - 1];
    int rows = forest_rows(images);
    struct tensor qkv = attention_qkv(h, layer, rows);
    struct attention all =
        attend(h, layer, images, qkv, 4.0 * layer.heads.queries * layer.heads.size * last.rows * rows);
    struct tensor prepared = tensor_rows(all.qkv, 0, rows);
    harness_record(h, prepared, ACTIVATIONS);
    harness_record(h, all.out, ACTIVATIONS);
    formula_check(h, &(struct formula){attention_formula, &all, all.out, .inputs = {{prepared}}});
    if (images.count == 1)
        return;
    struct attention alone = attend(h, layer, (struct forest){&(struct segment){0, last.rows, 0, -1}, 1},
                                    tensor_rows(qkv, last.first_row, last.rows), 0);
    harness_same_bits(h, alone.out, tensor_rows(all.out, last.first_row, last.rows));
}

/* Returns a layer as a vision transformer has it, with RoPE on whole heads. */
static struct test_layer vision_layer(struct harness *h, int heads, int size)
{
    return attention_layer(h, (struct head_shape){heads, heads, size, 1}, size, false, false);
}

static void run_large_images(struct harness *h, int head_size)
{
    run_images(h, vision_layer(h, 16, head_size),
               (struct forest){(struct segment[]){{0, h->large, 0, -1}, {h->large, h->large, 0, -1}}, 2});
}

/* The large scale makes the maxima of the online softmax rise by much from one block of keys to the next. */
static void check_attention(struct harness *h)
{
    static const struct segment images[] = {{0, 4, 0, -1}, {4, 64, 0, -1}, {68, 1, 0, -1}, {69, 197, 0, -1}};
    static const struct segment pair[] = {{0, 5, 0, -1}, {5, 66, 0, -1}};
    if (h->large) {
        run_large_images(h, 72);
        return;
    }
    run_images(h, vision_layer(h, 2, 12), (struct forest){images, COUNT_OF(images), 1});
    run_images(h, vision_layer(h, 3, 4), (struct forest){pair, COUNT_OF(pair)});
    run_images(h, vision_layer(h, 2, 72), (struct forest){pair, COUNT_OF(pair)});
    run_images(h, (struct test_layer){awkward_heads, .scale = 4}, (struct forest){&(struct segment){0, 100, 0, -1}, 1});
    run_images(h, (struct test_layer){{1, 1, 136, 1}}, (struct forest){&(struct segment){0, 70, 0, -1}, 1});
}

/* The image has more rows than a task of the CPU, and no number of them fills whole blocks. */
static void check_attention_edges(struct harness *h)
{
    static const struct segment images[] = {{0, 96, 0, -1}, {96, 531, 0, -1}};
    run_images(h, vision_layer(h, 2, 4), (struct forest){images, COUNT_OF(images)});
}

/* A GPU pads a head of 72 to 80. It cannot load the former in whole sectors, so its accesses are counted with the
 * latter. */
static void check_vision_aligned(struct harness *h)
{
    static const struct segment image = {0, 320, 0, -1};
    if (h->large) {
        run_large_images(h, 64);
        return;
    }
    run_images(h, vision_layer(h, 1, 64), (struct forest){&image, 1});
    run_images(h, vision_layer(h, 1, 80), (struct forest){&image, 1});
    run_patches(h, (struct patch_grid){2, 4, 2}, 0, 16, 2);
    run_position_embeddings(h, (struct patch_grid){4, 6, 2}, 4, 1152);
    run_layer_norm(h, 4, 1152);
}

const struct check vision_checks[] = {
    {"vision-inputs", check_vision_inputs},
    {"layer-norm", check_layer_norm, ALL_SHAPES, "B"},
    {"gelu", check_gelu},
    {"gelu-accuracy", check_gelu_accuracy, UNIT_TESTS_ONLY},
    {"vision-attention", check_attention, ALL_SHAPES, "FLOP"},
    {"vision-attention-edges", check_attention_edges, UNIT_TESTS_ONLY},
    {"vision-aligned", check_vision_aligned, ALL_SHAPES, "FLOP"},
    {0},
};
