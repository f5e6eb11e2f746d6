/* Adds n-gram embeddings to the residual streams (kernels/ops/ngrams.h). The unit of work is one stream of one row.
 * A step that reads what another finds for other rows is a parallel loop of its own.
 *
 * The workspace has the convolution's weights as [NGRAM_TAPS][width of x], each multiplied by its channel's weight in
 * the norm before it. The backward pass's terms follow them. */
#include "kernels/cpu/ops/ops.h"

/* One stream of one row. */
struct item {
    const struct ngram_layer *op;
    struct tensor dx; /* omitted in the forward pass */
    int range, row, stream;
    size_t index;       /* among all rows' streams */
    size_t first, size; /* its columns */
};

struct ngram_args {
    const struct ngram_layer *op;
    struct tensor dx;
    void (*step)(const struct item *item);
};

static void rows_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct ngram_args *args = argument;
    const struct ngram_layer *op = args->op;
    size_t size = (size_t)op->value.width, streams = (size_t)op->streams;
    for (size_t row = begin; row < end; row++) {
        int range = scan_range_of_row(op->recurrence.ranges, op->recurrence.range_count, (int)row);
        for (size_t stream = 0; range >= 0 && stream < streams; stream++)
            args->step(&(struct item){op, args->dx, range, (int)row, (int)stream, row * streams + stream, stream * size,
                                      size});
    }
}

static void run_step(struct device *device, const struct ngram_layer *op, struct tensor dx,
                     void (*step)(const struct item *item))
{
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->x.rows, rows_per_task((size_t)op->x.width), rows_task,
                    &(struct ngram_args){op, dx, step});
}

/* Returns the item's part of a tensor that is as wide as x. */
static float *part_of(const struct item *item, struct tensor tensor)
{
    return tensor_floats(tensor, (size_t)item->row) + item->first;
}

static const float *value_of(const struct item *item)
{
    return tensor_floats(item->op->value, (size_t)item->row);
}

static float *weights_of(const struct ngram_layer *op, int tap)
{
    return (float *)op->workspace + (size_t)tap * (size_t)op->x.width;
}

static float *terms_of(const struct ngram_layer *op)
{
    return weights_of(op, NGRAM_TAPS);
}

static size_t workspace(const struct device *device, const struct ngram_layer *op, bool backward)
{
    (void)device;
    return NGRAM_TAPS * (size_t)op->x.width * sizeof(float) + (backward ? ngram_terms_size(op) : 0);
}

static void prepare_weights(const struct ngram_layer *op)
{
    for (size_t channel = 0; channel < (size_t)op->x.width; channel++)
        for (int tap = 0; tap < NGRAM_TAPS; tap++)
            weights_of(op, tap)[channel] = op->taps[channel * NGRAM_TAPS + (size_t)tap] * op->value_norm[channel];
}

/* Returns a vector of the key, times the weights of both norms. */
INLINE vec weighted_key(const struct item *item, size_t i)
{
    const struct ngram_layer *op = item->op;
    size_t left = item->size - i, column = item->first + i;
    vec weights =
        vec_mul(vec_load_partial(op->key_norm + column, left), vec_load_partial(op->query_norm + column, left));
    return vec_mul(vec_load_partial(part_of(item, op->keys) + i, left), weights);
}

static void find_gate(const struct item *item)
{
    const float *x = part_of(item, item->op->x), *key = part_of(item, item->op->keys);
    vec dot = vec_zero();
    for (size_t i = 0; i < item->size; i += LANES)
        dot = vec_fma(weighted_key(item, i), vec_load_partial(x + i, item->size - i), dot);
    const float sums[NGRAM_SUMS] = {
        [NGRAM_KEY_SQUARES] = row_dot(key, key, item->size),
        [NGRAM_STREAM_SQUARES] = row_dot(x, x, item->size),
        [NGRAM_VALUE_SQUARES] = row_dot(value_of(item), value_of(item), item->size),
        [NGRAM_DOT] = vec_sum(dot),
    };
    item->op->gates[item->index] = ngram_gate_of(item->op, sums);
}

/* What the taps read for an item. A value is NULL before the start of the sequence. */
struct window {
    const float *values[NGRAM_TAPS];
    float scales[NGRAM_TAPS];
};

static const float *input_value(const struct item *item, struct ngram_input input)
{
    return input.row >= 0 ? tensor_floats(item->op->value, (size_t)input.row) : input.saved;
}

static struct window window_of(const struct item *item)
{
    struct window window;
    for (int tap = 0; tap < NGRAM_TAPS; tap++) {
        struct ngram_input input =
            ngram_input_of(item->op, item->range, item->row, item->stream, ngram_tap_distance(item->op, tap));
        window.values[tap] = input_value(item, input);
        window.scales[tap] = input.scale;
    }
    return window;
}

/* Returns a vector of the convolution, and sets `products` to its taps' terms without their scales. */
INLINE vec convolve(const struct item *item, const struct window *window, size_t i, vec products[NGRAM_TAPS])
{
    vec sum = vec_zero();
    UNROLLED
    for (int tap = 0; tap < NGRAM_TAPS; tap++) {
        vec value = window->values[tap] ? vec_load_partial(window->values[tap] + i, item->size - i) : vec_zero();
        products[tap] = vec_mul(vec_load_partial(weights_of(item->op, tap) + item->first + i, item->size - i), value);
        sum = vec_fma(products[tap], vec_splat(window->scales[tap]), sum);
    }
    return sum;
}

static void add_to_stream(const struct item *item)
{
    const struct ngram_layer *op = item->op;
    const struct window window = window_of(item);
    const float *x = part_of(item, op->x), *value = value_of(item);
    float *y = part_of(item, op->y);
    vec gate = vec_splat(op->gates[item->index].gate), unused[NGRAM_TAPS];
    for (size_t i = 0, left = item->size; i < item->size; i += LANES, left -= LANES) {
        vec sum = convolve(item, &window, i, unused);
        vec added = vec_fma(gate, vec_load_partial(value + i, left), vec_mul(sum, vec_sigmoid(sum)));
        vec_store_partial(y + i, left, vec_add(vec_load_partial(x + i, left), added));
    }
}

static void save_state(const struct item *item)
{
    const struct ngram_layer *op = item->op;
    for (int distance = 0, count = ngram_entries_to_save(op, item->range, item->row); distance < count; distance++) {
        struct ngram_input input = ngram_input_of(op, item->range, item->row, item->stream, distance);
        float *entry = ngram_final_entry(op, item->range, item->row, distance);
        if (item->stream == 0)
            memcpy(entry, input_value(item, input), item->size * sizeof *entry);
        entry[item->size + (size_t)item->stream] = input.scale;
    }
}

static void forward(struct device *device, const struct ngram_layer *op)
{
    prepare_weights(op);
    run_step(device, op, (struct tensor){0}, find_gate);
    run_step(device, op, (struct tensor){0}, add_to_stream);
    if (ngram_saves_states(op))
        run_step(device, op, (struct tensor){0}, save_state);
}

static void find_terms(const struct item *item)
{
    const struct window window = window_of(item);
    const float *dy = part_of(item, item->dx);
    float *terms = terms_of(item->op) + item->index * NGRAM_TERMS;
    vec sums[NGRAM_TAPS], products[NGRAM_TAPS];
    for (int tap = 0; tap < NGRAM_TAPS; tap++)
        sums[tap] = vec_zero();
    for (size_t i = 0; i < item->size; i += LANES) {
        vec sum = convolve(item, &window, i, products);
        vec dsum = vec_mul(vec_load_partial(dy + i, item->size - i), vec_silu_derivative(sum, vec_sigmoid(sum)));
        UNROLLED
        for (int tap = 0; tap < NGRAM_TAPS; tap++)
            sums[tap] = vec_fma(dsum, products[tap], sums[tap]);
    }
    for (int tap = 0; tap < NGRAM_TAPS; tap++)
        terms[tap] = vec_sum(sums[tap]);
    terms[NGRAM_TAPS] = row_dot(dy, value_of(item), item->size);
}

static void add_gradient(const struct item *item)
{
    const struct ngram_layer *op = item->op;
    const struct ngram_gate *gate = &op->gates[item->index];
    const float *x = part_of(item, op->x);
    float *dx = part_of(item, item->dx);
    float dgate = ngram_gate_gradient(op, terms_of(op), item->range, item->row, item->stream);
    vec key_factor = vec_splat(dgate * gate->key_factor), stream_factor = vec_splat(dgate * gate->stream_factor);
    for (size_t i = 0, left = item->size; i < item->size; i += LANES, left -= LANES) {
        vec sum = vec_fma(vec_load_partial(x + i, left), stream_factor, vec_load_partial(dx + i, left));
        vec_store_partial(dx + i, left, vec_fma(weighted_key(item, i), key_factor, sum));
    }
}

static void backward(struct device *device, const struct ngram_layer *op, struct tensor dx)
{
    prepare_weights(op);
    run_step(device, op, dx, find_terms);
    run_step(device, op, dx, add_gradient);
    for (int i = 0; op->recurrence.cuts.incoming > 0 && i < ngram_gradient_floats(op->streams, op->dilation); i++)
        ngram_carry_gradient(op, terms_of(op), i);
}

void ngrams_install(struct device *device)
{
    device->ngrams = (struct ngram_ops){workspace, forward, backward};
}
