/* Checks of projections, dense and through experts: their shapes, and what must not depend on the batch. */
#include "launcher/selftest/checks/network.h"

static void record_results(struct harness *h, const struct network_results *results)
{
    harness_record(h, results->y, ACTIVATIONS);
    harness_record(h, results->dx, ACTIVATIONS);
    if (results->dgates.data)
        harness_record(h, results->dgates, ACTIVATIONS);
    for (int i = 0; i < NETWORK_ADAPTERS; i++)
        for (size_t j = 0; j < COUNT_OF(results->gradients[i]); j++)
            if (results->gradients[i][j].data)
                harness_record(h, results->gradients[i][j], ACTIVATIONS);
}

/* Runs a batch, whose first `rows` rows must get the bits that `whole` has from row `first` on. */
static struct network_results compare_rows(const struct network *network, const struct network_results *whole,
                                           int first, int rows, struct network_batch batch)
{
    struct network_results part = network_run(network, batch);
    harness_same_bits(network->h, tensor_rows(whole->y, first, rows), tensor_rows(part.y, 0, rows));
    harness_same_bits(network->h, tensor_rows(whole->dx, first, rows), tensor_rows(part.dx, 0, rows));
    if (whole->dgates.data)
        harness_same_bits(network->h, tensor_rows(whole->dgates, first, rows), tensor_rows(part.dgates, 0, rows));
    return part;
}

static void check_invariance(const struct network *network, const struct network_results *whole)
{
    /* The first adapter gets the same rows and gradients when it is alone in the batch. */
    int start = network->spans[0].first_row, count = network->spans[0].rows;
    struct network_results alone = compare_rows(network, whole, start, count, (struct network_batch){start, count});
    for (size_t i = 0; i < COUNT_OF(alone.gradients[0]); i++)
        if (alone.gradients[0][i].data)
            harness_same_bits(network->h, whole->gradients[0][i], alone.gradients[0][i]);

    /* An adapter of NaNs does not touch the rows before its own. */
    int end = network->spans[1].first_row, first = MAX(end - 20, 0), rows = MIN(network->shape.rows - first, 40);
    compare_rows(network, whole, first, end - first, (struct network_batch){first, rows, ADAPTERS_SECOND_IS_NAN});

    /* A few rows get the same bits alone. The single layout's shapes are cheap enough to try many more sizes. */
    bool cheap = network->shape.layout == LAYOUT_SINGLE;
    for (int few = 1; few + 3 <= count && (few < 100 || network->h->large); few = cheap ? few + 1 + few / 3 : 12 * few)
        compare_rows(network, whole, start + 3, few, (struct network_batch){start + 3, few});

    /* An adapter whose B is zero changes nothing. */
    struct network_results base = network_run(network, (struct network_batch){first, rows, ADAPTERS_NONE});
    compare_rows(network, &base, 0, rows, (struct network_batch){first, rows, ADAPTERS_B_IS_ZERO});
}

/* Regular shapes are for counting what a GPU's kernels do with a real model's, so they run in one batch only. */
static void run_shape(struct harness *h, struct network_shape shape)
{
    const struct network *network = network_make(h, &shape);
    struct network_results whole = network_run(network, (struct network_batch){0, shape.rows});
    record_results(h, &whole);
    if (shape.layout != LAYOUT_REGULAR)
        check_invariance(network, &whole);
    if (h->large)
        network_run(network, (struct network_batch){0, shape.rows, .timed = true});
}

/* The arguments after `h` are the kind, rows, inputs, {outputs}, LoRA rank and type of weights, and then any options.
 */
#define RUN_SHAPE(h, ...) run_shape(h, (struct network_shape){__VA_ARGS__})

static void check_linear(struct harness *h)
{
    const int side = h->large;
    if (side) {
        RUN_SHAPE(h, NETWORK_DENSE, side, side, {side, side / 4, side / 4}, 32, DTYPE_BF16);
        RUN_SHAPE(h, NETWORK_DENSE, side / 2, 3 * side, {side}, 32, DTYPE_BF16);
        RUN_SHAPE(h, NETWORK_DENSE, side / 4, side, {2 * side}, 32, DTYPE_BF16, .fp32_output = true);
        return;
    }
    RUN_SHAPE(h, NETWORK_DENSE, 1, 1, {1}, 1, DTYPE_F32, .fp32_output = true);
    RUN_SHAPE(h, NETWORK_DENSE, 75, 37, {70}, 5, DTYPE_BF16, .biased = true);
    RUN_SHAPE(h, NETWORK_DENSE, 19, 530, {17}, 66, DTYPE_F16, .fp32_output = true);
    RUN_SHAPE(h, NETWORK_DENSE, 33, 46, {22, 8, 11, 101}, 9, DTYPE_BF16, .biased = true, .accumulates = true);
}

/* There are enough rows for the kernels that training takes, whose bits the fewer rows of decoding must match. */
static void check_linear_tall(struct harness *h)
{
    RUN_SHAPE(h, NETWORK_DENSE, 720, 280, {24, 13}, 12, DTYPE_BF16, .fp32_output = true);
}

static void check_gates(struct harness *h)
{
    const int side = h->large;
    if (side) {
        RUN_SHAPE(h, NETWORK_MLP, side / 2, side, {2 * side, 2 * side}, 32, DTYPE_BF16);
        return;
    }
    RUN_SHAPE(h, NETWORK_MLP, 37, 46, {101, 101}, 5, DTYPE_BF16, .biased = true);
    RUN_SHAPE(h, NETWORK_SHARED_EXPERT, 18, 24, {264, 264}, 8, DTYPE_BF16);
    RUN_SHAPE(h, NETWORK_MLP, 19, 22, {41, 41}, 3, DTYPE_BF16, .accumulates = true, .activation = {ACTIVATION_GEGLU});
    RUN_SHAPE(h, NETWORK_MLP, 21, 30, {101}, 5, DTYPE_BF16, .biased = true, .activation = {ACTIVATION_SQUARED_RELU});
}

static void check_linear_aligned(struct harness *h)
{
    RUN_SHAPE(h, NETWORK_DENSE, 640, 576, {128, 64}, 32, DTYPE_BF16, .layout = LAYOUT_REGULAR);
    RUN_SHAPE(h, NETWORK_DENSE, 128, 128, {320}, 32, DTYPE_BF16, .fp32_output = true, .layout = LAYOUT_REGULAR);
    RUN_SHAPE(h, NETWORK_DENSE, 128, 128, {128}, 32, DTYPE_BF16, .accumulates = true, .layout = LAYOUT_REGULAR);
    RUN_SHAPE(h, NETWORK_MLP, 64, 128, {512, 512}, 32, DTYPE_BF16, .layout = LAYOUT_REGULAR);
    RUN_SHAPE(h, NETWORK_MLP, 64, 128, {256}, 32, DTYPE_BF16, .accumulates = true, .layout = LAYOUT_REGULAR,
              .activation = {ACTIVATION_SQUARED_RELU});
}

static void check_experts(struct harness *h)
{
    const int side = h->large;
    if (side) {
        RUN_SHAPE(h, NETWORK_EXPERTS, side, side / 2, {side / 8, side / 8}, 32, DTYPE_BF16,
                  .routing = {NULL, 32, 4, 0, 32, .normalizes = true});
        return;
    }
    RUN_SHAPE(h, NETWORK_EXPERTS, 35, 70, {21, 21}, 5, DTYPE_BF16, .accumulates = true, .routing = {NULL, 5, 3, 1, 3});
    RUN_SHAPE(h, NETWORK_EXPERTS, 9, 18, {8, 8}, 35, DTYPE_BF16, .routing = {NULL, 11, 9, 8, 2});
}

/* The clamp's limit is out of reach, since rounding would move inputs across it and so change their gradients. */
static void check_experts_variants(struct harness *h)
{
    RUN_SHAPE(h, NETWORK_EXPERTS, 23, 38, {37, 37}, 3, DTYPE_BF16, .biased = true, .routing = {NULL, 5, 3, 1, 3, true},
              .activation = {ACTIVATION_CLAMPED_SWIGLU, 1.702F, 100});
    RUN_SHAPE(h, NETWORK_EXPERTS, 110, 18, {70}, 3, DTYPE_BF16, .biased = true,
              .routing = {NULL, 6, 3, 1, 2, true, {2.5F, 3, 2}}, .activation = {ACTIVATION_SQUARED_RELU});
}

static void check_experts_tall(struct harness *h)
{
    RUN_SHAPE(h, NETWORK_EXPERTS, 210, 264, {24, 24}, 8, DTYPE_BF16, .routing = {NULL, 3, 2, 1, 2});
}

static void check_experts_aligned(struct harness *h)
{
    for (int rows = 128; rows >= 64; rows /= 2)
        RUN_SHAPE(h, NETWORK_EXPERTS, rows, 256, {64, 64}, 32, DTYPE_BF16, .biased = rows == 64,
                  .layout = LAYOUT_REGULAR, .routing = {NULL, 4, 2, 0, 4, .normalizes = true});
}

/* Slices start and end inside groups, and fused parts differ in format. */
static void check_quantized(struct harness *h)
{
    const struct quantization fp8 = {FORMAT_FP8, SCALE_F32, 128, 91}, mxfp4 = {FORMAT_MXFP4, SCALE_E8M0, 32, 27},
                              int4 = {FORMAT_INT4, SCALE_BF16, 64, 27}, plain = {FORMAT_PLAIN};
    RUN_SHAPE(h, NETWORK_DENSE, 45, 110, {22, 8, 11, 37}, 5, DTYPE_BF16, .biased = true,
              .quantization = {fp8, plain, mxfp4, int4});
    RUN_SHAPE(h, NETWORK_MLP, 19, 46, {41, 41}, 5, DTYPE_BF16, .quantization = {int4, int4, fp8});
    const struct quantization of_experts[] = {
        {FORMAT_FP8, SCALE_E8M0, 32}, {FORMAT_MXFP4, SCALE_E8M0, 32}, {FORMAT_INT4, SCALE_F16, 32}};
    for (const struct quantization *each = of_experts; each < of_experts + COUNT_OF(of_experts); each++)
        RUN_SHAPE(h, NETWORK_EXPERTS, 21, 70, {35, 35}, 5, DTYPE_BF16, .routing = {NULL, 3, 2, 1, 2},
                  .quantization = {*each, *each, *each});
}

static void check_quantized_edges(struct harness *h)
{
    /* Rows, inputs, outputs, group and offset, on both sides of every step, group, chunk and block. */
    static const int shapes[][5] = {{6, 3, 5, 32, 31},     {9, 5, 17, 32, 2},     {14, 64, 64, 32, 0},
                                    {11, 131, 70, 96, 88}, {40, 601, 35, 128, 7}, {27, 21, 601, 32, 20}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        const int *s = shapes[i];
        struct quantization bytes = {FORMAT_FP8, i % 2 ? SCALE_F32 : SCALE_BF16, s[3], s[4]};
        struct quantization nibbles = {i % 2 ? FORMAT_INT4 : FORMAT_MXFP4, i % 2 ? SCALE_F32 : SCALE_E8M0, s[3], s[4]};
        RUN_SHAPE(h, NETWORK_DENSE, s[0], s[1], {s[2], s[2]}, 3, DTYPE_BF16, .layout = LAYOUT_SINGLE,
                  .quantization = {bytes, nibbles});
    }
}

/* With this many rows, a GPU may widen the weights for cuBLAS, whose bits the fewer rows of decoding must match. */
static void check_quantized_tall(struct harness *h)
{
    const struct quantization fp8 = {FORMAT_FP8, SCALE_F32, 32, 9};
    RUN_SHAPE(h, NETWORK_DENSE, 520, 70, {32, 13}, 5, DTYPE_BF16, .biased = true, .quantization = {fp8, fp8});
}

/* The rows take both sizes of a GPU's tiles. */
static void check_quantized_aligned(struct harness *h)
{
    const struct quantization fp8 = {FORMAT_FP8, SCALE_F32, 128}, mxfp4 = {FORMAT_MXFP4, SCALE_E8M0, 32},
                              int4 = {FORMAT_INT4, SCALE_BF16, 32};
    for (int rows = 128; rows >= 32; rows /= 4) {
        RUN_SHAPE(h, NETWORK_DENSE, rows, 384, {128, 64}, 32, DTYPE_BF16, .layout = LAYOUT_REGULAR,
                  .quantization = {fp8, fp8});
        RUN_SHAPE(h, NETWORK_EXPERTS, rows, 256, {64, 64}, 32, DTYPE_BF16, .layout = LAYOUT_REGULAR,
                  .routing = {NULL, 2, 2, 0, 2, .normalizes = true}, .quantization = {mxfp4, mxfp4, int4});
    }
}

static void check_linear_edges(struct harness *h)
{
    /* Rows, inputs, outputs and LoRA rank, on both sides of every tile and block. The types of weights take turns. */
    static const int shapes[][4] = {{1, 1, 1, 1},     {1, 70, 130, 16},  {5, 33, 15, 3},    {24, 16, 64, 32},
                                    {25, 401, 17, 5}, {31, 20, 531, 17}, {40, 390, 400, 2}, {61, 790, 83, 7},
                                    {61, 790, 83, 7}, {61, 790, 83, 7}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        RUN_SHAPE(h, NETWORK_DENSE, shapes[i][0], shapes[i][1], {shapes[i][2], shapes[i][2]}, shapes[i][3], i % 3,
                  .biased = true, .layout = LAYOUT_SINGLE);
    RUN_SHAPE(h, NETWORK_SHARED_EXPERT, 7, 9, {37, 37}, 3, DTYPE_BF16, .biased = true, .layout = LAYOUT_SINGLE);
    RUN_SHAPE(h, NETWORK_EXPERTS, 9, 21, {21, 21}, 1, DTYPE_BF16, .layout = LAYOUT_SINGLE,
              .routing = {NULL, 19, 4, 5, 8, .normalizes = true});
    RUN_SHAPE(h, NETWORK_EXPERTS, 9, 21, {21}, 1, DTYPE_BF16, .layout = LAYOUT_REGULAR,
              .routing = {NULL, 19, 4, 5, 8, .normalizes = true});
}

const struct check linear_checks[] = {
    {"linear", check_linear, ALL_SHAPES, "FLOP"},
    {"linear-tall", check_linear_tall},
    {"gates", check_gates, ALL_SHAPES, "FLOP"},
    {"linear-aligned", check_linear_aligned},
    {"experts", check_experts, ALL_SHAPES, "FLOP"},
    {"experts-variants", check_experts_variants},
    {"experts-tall", check_experts_tall},
    {"experts-aligned", check_experts_aligned},
    {"quantized", check_quantized},
    {"quantized-edges", check_quantized_edges, UNIT_TESTS_ONLY},
    {"quantized-tall", check_quantized_tall},
    {"quantized-aligned", check_quantized_aligned},
    {"linear-edges", check_linear_edges, UNIT_TESTS_ONLY},
    {0},
};
