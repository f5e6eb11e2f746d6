/* Adds n-gram embeddings to the residual streams (kernels/ops/ngrams.h). In every step a block takes one stream of
 * one row. A step that reads what another finds for other rows is a kernel of its own. The workspace has the backward
 * pass's terms. */
#include "kernels/cuda/rows.cuh"

static_assert(NGRAM_TAPS == HALF_VEC, "a channel's taps are loaded as half a vector");

/* One stream of one row. */
struct item {
    int range, row, stream;
    int first, size; /* its columns */
};

enum step { FIND_GATE, ADD_TO_STREAM, SAVE_STATE, FIND_TERMS, ADD_GRADIENT };

/* Loads half a vector of the key, and of the key times the weights of both norms. */
INLINE void load_key(const struct ngram_layer &op, const item &at, int i, float *key, float *weighted)
{
    float query_weights[HALF_VEC];
    load_half_vector(key, bf16_row(op.keys, at.row) + at.first + i, at.size - i);
    load_half_vector(weighted, op.key_norm + at.first + i, at.size - i);
    load_half_vector(query_weights, op.query_norm + at.first + i, at.size - i);
    UNROLLED
    for (int k = 0; k < HALF_VEC; k++)
        weighted[k] *= key[k] * query_weights[k];
}

INLINE void find_gate(const struct ngram_layer &op, const item &at)
{
    float sums[NGRAM_SUMS] = {};
    for_own_columns(at.size, [&](int i, int remaining) {
        MAIN_LOOP
        float key[HALF_VEC], weighted[HALF_VEC], x[HALF_VEC], value[HALF_VEC];
        load_key(op, at, i, key, weighted);
        load_half_vector(x, tensor_floats(op.x, at.row) + at.first + i, remaining);
        load_half_vector(value, bf16_row(op.value, at.row) + i, remaining);
        sums[NGRAM_KEY_SQUARES] = add_products(key, key, sums[NGRAM_KEY_SQUARES]);
        sums[NGRAM_STREAM_SQUARES] = add_products(x, x, sums[NGRAM_STREAM_SQUARES]);
        sums[NGRAM_VALUE_SQUARES] = add_products(value, value, sums[NGRAM_VALUE_SQUARES]);
        sums[NGRAM_DOT] = add_products(weighted, x, sums[NGRAM_DOT]);
    });
    block_reduce_sums(sums);
    if (threadIdx.x == 0)
        op.gates[blockIdx.x] = ngram_gate_of(&op, sums);
}

/* Loads half a vector of an input's value, which is zeros before the start of a sequence. */
INLINE void load_value(const struct ngram_layer &op, const struct ngram_input &input, int i, int remaining,
                       float *value)
{
    if (input.saved)
        load_half_vector(value, input.saved + i, remaining);
    else
        load_half_vector(value, bf16_row(op.value, MAX(input.row, 0)) + i, input.row < 0 ? 0 : remaining);
}

/* Half a vector of the convolution. `products` are its taps' terms without their scales. */
struct convolved {
    float sums[HALF_VEC], products[NGRAM_TAPS][HALF_VEC];
    float value[HALF_VEC]; /* the row's own */
};

/* Calls body(column, elements remaining, a `convolved`) for each of this thread's half vectors. */
template <class Body> INLINE void convolve(const struct ngram_layer &op, const item &at, Body body)
{
    struct ngram_input inputs[NGRAM_TAPS];
    UNROLLED
    for (int tap = 0; tap < NGRAM_TAPS; tap++)
        inputs[tap] = ngram_input_of(&op, at.range, at.row, at.stream, ngram_tap_distance(&op, tap));
    for_own_columns(at.size, [&](int i, int remaining) {
        float taps[HALF_VEC][NGRAM_TAPS], weights[HALF_VEC];
        convolved out = {};
        load_half_vector(weights, op.value_norm + at.first + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            load_half_vector(taps[k], op.taps + (size_t)(at.first + i + k) * NGRAM_TAPS,
                             k < remaining ? NGRAM_TAPS : 0);
        UNROLLED
        for (int tap = 0; tap < NGRAM_TAPS; tap++) {
            const struct ngram_input &input = inputs[tap];
            load_value(op, input, i, remaining, out.value);
            UNROLLED
            for (int k = 0; k < HALF_VEC; k++) {
                out.products[tap][k] = taps[k][tap] * weights[k] * out.value[k];
                out.sums[k] = fmaf(out.products[tap][k], input.scale, out.sums[k]);
            }
        }
        body(i, remaining, out);
    });
}

INLINE void add_to_stream(const struct ngram_layer &op, const item &at)
{
    float gate = op.gates[blockIdx.x].gate;
    convolve(op, at, [&](int i, int remaining, const convolved &in) {
        float x[HALF_VEC];
        load_half_vector(x, tensor_floats(op.x, at.row) + at.first + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            x[k] += fmaf(gate, in.value[k], in.sums[k] * sigmoid(in.sums[k]));
        store_half_vector(tensor_floats(op.y, at.row) + at.first + i, remaining, x);
    });
}

INLINE void save_state(const struct ngram_layer &op, const item &at)
{
    ROLLED
    for (int distance = 0, count = ngram_entries_to_save(&op, at.range, at.row); distance < count; distance++) {
        const struct ngram_input input = ngram_input_of(&op, at.range, at.row, at.stream, distance);
        float *entry = ngram_final_entry(&op, at.range, at.row, distance);
        if (threadIdx.x == 0)
            entry[at.size + at.stream] = input.scale;
        for_own_columns(at.stream == 0 ? at.size : 0, [&](int i, int remaining) {
            float value[HALF_VEC];
            load_value(op, input, i, remaining, value);
            store_half_vector(entry + i, remaining, value);
        });
    }
}

INLINE void find_terms(const struct ngram_layer &op, const item &at, struct tensor dy)
{
    float terms[NGRAM_TERMS] = {};
    convolve(op, at, [&](int i, int remaining, const convolved &in) {
        float gradient[HALF_VEC];
        load_half_vector(gradient, tensor_floats(dy, at.row) + at.first + i, remaining);
        terms[NGRAM_TAPS] = add_products(gradient, in.value, terms[NGRAM_TAPS]);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            gradient[k] *= silu_derivative(in.sums[k]);
        UNROLLED
        for (int tap = 0; tap < NGRAM_TAPS; tap++)
            terms[tap] = add_products(gradient, in.products[tap], terms[tap]);
    });
    block_reduce_sums(terms);
    UNROLLED
    for (int i = 0; i < NGRAM_TERMS; i++)
        if (threadIdx.x == 0)
            ((float *)op.workspace)[(size_t)blockIdx.x * NGRAM_TERMS + i] = terms[i];
}

INLINE void add_gradient(const struct ngram_layer &op, const item &at, struct tensor dx)
{
    float dgate = ngram_gate_gradient(&op, (const float *)op.workspace, at.range, at.row, at.stream);
    float key_factor = dgate * op.gates[blockIdx.x].key_factor;
    float stream_factor = dgate * op.gates[blockIdx.x].stream_factor;
    for_own_columns(at.size, [&](int i, int remaining) {
        MAIN_LOOP
        float key[HALF_VEC], weighted[HALF_VEC], x[HALF_VEC], sum[HALF_VEC];
        load_key(op, at, i, key, weighted);
        load_half_vector(x, tensor_floats(op.x, at.row) + at.first + i, remaining);
        load_half_vector(sum, tensor_floats(dx, at.row) + at.first + i, remaining);
        UNROLLED
        for (int k = 0; k < HALF_VEC; k++)
            sum[k] = fmaf(weighted[k], key_factor, fmaf(x[k], stream_factor, sum[k]));
        store_half_vector(tensor_floats(dx, at.row) + at.first + i, remaining, sum);
    });
}

template <step STEP> __global__ void LAUNCH_BOUNDS(ROW_THREADS) ngram_kernel(struct ngram_layer op, struct tensor dx)
{
    int row = (int)(blockIdx.x / op.streams), stream = (int)(blockIdx.x % op.streams), size = op.value.width;
    const item at = {scan_range_of_row(op.recurrence.ranges, op.recurrence.range_count, row), row, stream,
                     stream * size, size};
    if (at.range < 0)
        return;
    if constexpr (STEP == FIND_GATE)
        find_gate(op, at);
    else if constexpr (STEP == ADD_TO_STREAM)
        add_to_stream(op, at);
    else if constexpr (STEP == SAVE_STATE)
        save_state(op, at);
    else if constexpr (STEP == FIND_TERMS)
        find_terms(op, at, dx);
    else
        add_gradient(op, at, dx);
}

/* `bytes` are those of the tensors, and `weights` the number of floats that the step reads for each channel. */
template <step STEP>
static void launch_step(struct device *device, const struct ngram_layer *op, struct tensor dx, size_t bytes,
                        int weights)
{
    launch(device, ngram_kernel<STEP>, one_block_per_row((size_t)op->x.rows * op->streams, op->value.width),
           bytes + (size_t)weights * op->x.width * sizeof(float), *op, dx);
}

/* Returns the number of entries in the states of a paged batch, or else in those of so many cuts. */
static size_t entry_count(const struct ngram_layer *op, int cuts)
{
    return (size_t)(op->recurrence.paged ? op->recurrence.range_count : cuts) * ngram_history(op->dilation);
}

static void forward(struct device *device, const struct ngram_layer *op)
{
    size_t x = tensor_bytes(op->x), value = tensor_bytes(op->value), entry = op->value.width * sizeof(float);
    size_t rows = op->x.rows;
    size_t read = MIN(rows * (NGRAM_TAPS - 1), entry_count(op, op->recurrence.cuts.incoming));
    size_t written = MIN(rows, entry_count(op, op->recurrence.cuts.outgoing));
    launch_step<FIND_GATE>(device, op, {}, x + tensor_bytes(op->keys) + value, 2);
    launch_step<ADD_TO_STREAM>(device, op, {}, 2 * x + value + read * entry, NGRAM_TAPS + 1);
    if (ngram_saves_states(op))
        launch_step<SAVE_STATE>(device, op, {}, written * (entry + entry / 2), 0);
}

static void carry_gradients(struct device *device, const struct ngram_layer op)
{
    size_t floats = (size_t)ngram_gradient_floats(op.streams, op.dilation);
    for_each(device, floats, 3 * floats * op.recurrence.cuts.incoming * sizeof(float),
             [=] __device__(size_t element) { ngram_carry_gradient(&op, (const float *)op.workspace, (int)element); });
}

static void backward(struct device *device, const struct ngram_layer *op, struct tensor dx)
{
    size_t states = entry_count(op, op->recurrence.cuts.incoming) * op->value.width * sizeof(float);
    launch_step<FIND_TERMS>(device, op, dx, tensor_bytes(dx) + tensor_bytes(op->value) + states, NGRAM_TAPS + 1);
    launch_step<ADD_GRADIENT>(device, op, dx, 3 * tensor_bytes(dx) + tensor_bytes(op->keys), 2);
    if (op->recurrence.cuts.incoming > 0)
        carry_gradients(device, *op);
}

void cuda_install_ngrams(struct device *device)
{
    device->ngrams.forward = forward;
    device->ngrams.backward = backward;
}
