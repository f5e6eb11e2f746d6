/* Checks of the layer that adds n-gram embeddings to the residual streams. */
#include "launcher/selftest/checks/formula.h"
#include "launcher/selftest/checks/piecewise.h"

/* A tree with forks that are closer together than the convolution reaches, and a second tree. */
static const struct segment bushy_segments[] = {{0, 24, 0, -1}, {24, 3, 14, 0}, {27, 8, 17, 1}, {35, 1, 15, 1},
                                                {36, 5, 12, 0}, {41, 1, 12, 0}, {42, 4, 0, -1}};
static const struct forest bushy = {bushy_segments, COUNT_OF(bushy_segments), 2};

struct ngram_case {
    struct ngram_layer op;
    struct forest forest;
};

/* The inputs are x, the keys and the value. */
static void ngram_formula(const struct evaluation *e)
{
    const struct ngram_case *test = e->context;
    const struct ngram_layer *op = &test->op;
    size_t rows = forest_rows(test->forest), width = op->x.width, size = op->value.width;
    double *key = harness_host(e->h, 2 * size + rows * width, sizeof *key), *query = key + size, *normed = query + size;
    for (size_t at = 0; at < rows * width; at += size) {
        formula_rms_norm(e->in[1] + at, size, op->key_norm + at % width, op->epsilon, key);
        formula_rms_norm(e->in[0] + at, size, op->query_norm + at % width, op->epsilon, query);
        double score = formula_dot(key, query, size) / sqrt((double)size);
        double gate = formula_sigmoid(copysign(sqrt(fmax(fabs(score), 1e-6)), score));
        for (size_t i = 0; i < size; i++)
            e->out[at + i] = gate * e->in[2][at / width * size + i];
        formula_rms_norm(e->out + at, size, op->value_norm + at % width, op->epsilon, normed + at);
    }
    for (size_t i = 0; i < rows * width; i++) {
        double sum = 0;
        for (int back = 0, from = (int)(i / width); back < NGRAM_TAPS * op->dilation && from >= 0; back++) {
            if (back % op->dilation == 0)
                sum +=
                    op->taps[(i % width + 1) * NGRAM_TAPS - 1 - back / op->dilation] * normed[from * width + i % width];
            from = forest_row_before(test->forest, from);
        }
        e->out[i] += e->in[0][i] + sum * formula_sigmoid(sum);
    }
}

/* Returns random weights that are positive, as a norm's mostly are. */
static const float *positive_weights(struct harness *h, int count)
{
    float *weights = harness_host(h, (size_t)count, sizeof *weights);
    for (int i = 0; i < count; i++)
        weights[i] = 1 + harness_random(h) / 2;
    return harness_upload(h, weights, (size_t)count, sizeof *weights);
}

/* The gate's derivative has a pole where the score is 0. So each stream of x is noise plus its key, with either sign.
 */
static struct tensor streams_near_keys(struct harness *h, struct tensor keys, int size)
{
    struct tensor x = harness_tensor(h, DTYPE_F32, keys.rows, keys.width);
    const float *key = harness_download(h, keys);
    float *host = harness_host(h, tensor_extent(x), 1), share = 4 / sqrtf((float)size);
    for (size_t i = 0, width = keys.width; i < keys.rows * width; i++)
        host[i / width * x.stride + i % width] = harness_random(h) + (i / size % 2 ? share : -share) * key[i];
    h->device->upload(h->device, x.data, host, tensor_extent(x));
    return x;
}

static void describe_batch(struct harness *h, struct ngram_layer *op, struct forest forest)
{
    op->recurrence = harness_scan_ranges(h, forest);
    op->positions = harness_batch(h, forest)->positions;
}

/* The epsilon is large, because only through it does the convolution's input depend on the gate. */
static struct ngram_case make_case(struct harness *h, struct forest forest, int streams, int size, int dilation)
{
    int rows = forest_rows(forest) + forest.padding, width = streams * size;
    struct ngram_layer op = {.streams = streams, dilation, .epsilon = 0.05F, .states.offset = STATE_OFFSET};
    describe_batch(h, &op, forest);
    op.keys = harness_activations(h, rows, width);
    op.value = harness_activations(h, rows, size);
    op.x = streams_near_keys(h, op.keys, size);
    op.y = harness_blank(h, DTYPE_F32, rows, width);
    op.key_norm = positive_weights(h, width);
    op.query_norm = positive_weights(h, width);
    op.value_norm = harness_floats(h, (size_t)width);
    op.taps = harness_floats(h, (size_t)width * NGRAM_TAPS);
    op.gates = harness_nans(h, (size_t)rows * (size_t)streams * sizeof *op.gates);
    op.workspace = harness_nans(h, h->device->ngrams.workspace(h->device, &op, true));
    return (struct ngram_case){op, forest};
}

/* The first sequence must get the same bits when it goes through its state in steps, in place and with padding. The
 * state begins as NaNs. `steps` ends with a zero. */
static void compare_steps(struct harness *h, const struct ngram_layer *whole, const int *steps)
{
    struct segment step = {.parent = -1};
    size_t floats = STATE_OFFSET + ngram_state_floats(whole->streams, whole->value.width, whole->dilation);
    step.state = harness_nans(h, floats * sizeof(float));
    for (; (step.rows = *steps++) > 0; step.position += step.rows) {
        struct ngram_layer op = *whole;
        describe_batch(h, &op, (struct forest){&step, 1, 1});
        op.x = op.y = harness_copy(h, tensor_rows(op.x, step.position, step.rows), 1);
        op.keys = tensor_rows(op.keys, step.position, step.rows + 1);
        op.value = tensor_rows(op.value, step.position, step.rows + 1);
        h->device->ngrams.forward(h->device, &op);
        harness_same_bits(h, tensor_rows(op.y, 0, step.rows), tensor_rows(whole->y, step.position, step.rows));
    }
}

static struct ngram_layer piece_of(struct ngram_layer op, const struct piece *piece)
{
    struct tensor *tensors[] = {&op.x, &op.y, &op.keys, &op.value};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        *tensors[i] = tensor_rows(*tensors[i], piece->first, piece->rows);
    op.recurrence = piece->recurrence;
    op.positions += piece->first;
    op.gates += (size_t)piece->first * (size_t)op.streams;
    return op;
}

/* Like piecewise_scan. */
static void run_chunks(struct harness *h, const struct ngram_case *test, struct tensor dx)
{
    struct ngram_layer chunked = test->op;
    struct pieces pieces =
        piecewise_chunks(h, test->forest, ngram_state_floats(chunked.streams, chunked.value.width, chunked.dilation),
                         (size_t)ngram_gradient_floats(chunked.streams, chunked.dilation));
    chunked.states = pieces.states;
    chunked.y = harness_blank(h, DTYPE_F32, forest_rows(test->forest), chunked.y.width);
    for (int i = 0; i < pieces.count; i++) {
        struct ngram_layer op = piece_of(chunked, &pieces.each[i]);
        h->device->ngrams.forward(h->device, &op);
    }
    harness_same_bits(h, chunked.y, tensor_rows(test->op.y, 0, chunked.y.rows));
    for (int i = pieces.count - 1; i >= 0; i--) {
        struct ngram_layer op = piece_of(chunked, &pieces.each[i]);
        h->device->ngrams.backward(h->device, &op, tensor_rows(dx, pieces.each[i].first, op.x.rows));
    }
}

/* `steps` may be NULL. */
static void run_ngrams(struct harness *h, struct ngram_case test, const int *steps)
{
    const struct ngram_layer *op = &test.op;
    int rows = forest_rows(test.forest);
    struct tensor dx = harness_tensor(h, DTYPE_F32, op->x.rows, op->x.width), y = tensor_rows(op->y, 0, rows);
    struct formula formula = {ngram_formula,
                              &test,
                              y,
                              formula_save(h, dx),
                              {{tensor_rows(op->x, 0, rows), tensor_rows(dx, 0, rows)}, {op->keys}, {op->value}}};
    while (harness_repeat(h, (double)(7 * tensor_bytes(op->x) + 2 * tensor_bytes(op->keys)))) {
        h->device->ngrams.forward(h->device, op);
        if (test.forest.chunk_rows > 0)
            run_chunks(h, &test, dx);
        else
            h->device->ngrams.backward(h->device, op, dx);
    }
    harness_record(h, y, FP32);
    harness_record(h, tensor_rows(dx, 0, rows), FP32);
    formula_check(h, &formula);
    if (steps)
        compare_steps(h, op, steps);
}

static void check_ngrams(struct harness *h)
{
    if (h->large) {
        struct forest single = {&(struct segment){0, h->large, 0, -1}, 1};
        run_ngrams(h, make_case(h, single, 4, CEIL_DIV(h->large, 4), 3), NULL);
        return;
    }
    run_ngrams(h, make_case(h, bushy, 3, 141, 3), (int[]){2, 1, 1, 12, 1, 7, 0});
    run_ngrams(h, make_case(h, bushy, 2, 38, 2), NULL);
}

/* Most of the chunks are shorter than the convolution reaches, so a state passes through several. */
static void check_ngram_chunks(struct harness *h)
{
    static const int sizes[] = {1, 4, 13, 26};
    struct forest forest = bushy;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        forest.chunk_rows = sizes[i];
        run_ngrams(h, make_case(h, forest, 2, 38, 2 + (int)i % 2), NULL);
    }
}

static void check_ngrams_aligned(struct harness *h)
{
    run_ngrams(h, make_case(h, (struct forest){&(struct segment){0, 12, 0, -1}, 1}, 4, 1024, 3), NULL);
    run_ngrams(h, make_case(h, (struct forest){&(struct segment){0, 20, 0, -1}, 1, .chunk_rows = 10}, 2, 1024, 3),
               NULL);
}

const struct check ngram_checks[] = {
    {"ngrams", check_ngrams, ALL_SHAPES, "B"},
    {"ngram-chunks", check_ngram_chunks},
    {"ngrams-aligned", check_ngrams_aligned},
    {0},
};
