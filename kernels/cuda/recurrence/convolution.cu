/* The short causal depthwise convolution before a scan, fused with SiLU and with the normalization of q and k.
 *
 * A subwarp takes one head through one chunk of rows, and keeps a sliding window of inputs in registers. The backward
 * pass has two kernels: the first takes the gradient through the norm and SiLU, and the second through the taps.
 *
 * The gradient that is carried to a cut is that of the weighted sums at the HISTORY positions after it, nearest first,
 * each summed over all branches. A third kernel adds to it. */
#include "kernels/cuda/recurrence/recurrence.cuh"

constexpr int HISTORY = CONVOLUTION_TAPS - 1;
constexpr int BATCHED_ROWS = 4; /* rows whose loads are in flight together */

/* One lane's work: a vector of channels in one chunk of rows. */
struct lane_task {
    struct scan_chunk chunk;
    int column, remaining, head_size;
    bool normalized; /* equal in both subwarps of a warp, since q and k together have an even number of heads */
    float weights[CONVOLUTION_TAPS][VEC], biases[VEC];
};

/* If the number of heads is odd, an idle subwarp completes each chunk's last warp, whose shuffles need all its
 * lanes. */
static inline HOST_DEVICE int subwarps_per_chunk(struct scan_shape shape)
{
    return ROUND_UP(convolved_head_count(shape), WARP / LANES_PER_HEAD);
}

INLINE lane_task lane_task_of(const struct convolution &op, size_t item, int lane)
{
    int subwarps = subwarps_per_chunk(op.shape), index = (int)(item % subwarps);
    struct convolved_head head = convolved_head_at(&op, index);
    lane_task task;
    task.chunk = op.recurrence.chunks[item / subwarps];
    task.column = head.first_channel + lane * VEC;
    task.remaining = index < convolved_head_count(op.shape) ? head.size - lane * VEC : 0;
    task.head_size = head.size;
    task.normalized = head.normalized;
    load_vector(task.biases, head.biases ? head.biases + lane * VEC : head.weights, head.biases ? task.remaining : 0);
    UNROLLED
    for (int first = 0; first < CONVOLUTION_TAPS * VEC; first += VEC) {
        float loaded[VEC];
        load_vector(loaded, head.weights + lane * VEC * CONVOLUTION_TAPS + first,
                    task.remaining * CONVOLUTION_TAPS - first);
        UNROLLED
        for (int i = 0; i < VEC; i++)
            task.weights[i % CONVOLUTION_TAPS][(first + i) / CONVOLUTION_TAPS] = loaded[i];
    }
    return task;
}

/* The window holds the rows that the taps read, oldest first. Drops the oldest row, to make room for a new last one. */
INLINE void shift_window(float (&window)[CONVOLUTION_TAPS][VEC])
{
    UNROLLED
    for (int i = 0; i < HISTORY * VEC; i++)
        window[i / VEC][i % VEC] = window[i / VEC + 1][i % VEC];
}

/* Returns the lane's channels in one row of a state, or of a cut's gradient. Both are [HISTORY][channels]. */
INLINE float *row_of_state(const struct convolution &op, const lane_task &task, float *state, int row)
{
    return state + (size_t)row * op.x.width + task.column;
}

/* Fills all but the first row of the window with the inputs that come before `row`. */
INLINE void load_window(const struct convolution &op, const lane_task &task, int row,
                        float (&window)[CONVOLUTION_TAPS][VEC])
{
    UNROLLED
    for (int i = 0; i < HISTORY; i++) {
        struct scan_row source = scan_row_before(op.recurrence.ranges, task.chunk.range, row, HISTORY - i);
        float *state = source.row < 0 ? scan_initial_state(op.states, &op.recurrence.ranges[source.range]) : nullptr;
        if (state)
            load_vector(window[i + 1], row_of_state(op, task, state, HISTORY + source.row), task.remaining);
        else
            load_vector(window[i + 1], bf16_row(op.x, MAX(source.row, 0)) + task.column,
                        source.row < 0 ? 0 : task.remaining);
    }
}

/* Saves a range's last inputs as its final state. Only the lanes of its first chunk do so, because they are the ones
 * that read a paged sequence's old state. */
INLINE void save_state(const struct convolution &op, const lane_task &task)
{
    const struct scan_range &range = op.recurrence.ranges[task.chunk.range];
    float *state = scan_final_state(op.states, &range);
    if (!state || task.chunk.first_row != range.first_row)
        return;
    float window[CONVOLUTION_TAPS][VEC];
    load_window(op, task, range.first_row + range.rows, window);
    UNROLLED
    for (int i = 0; i < HISTORY; i++)
        store_vector(row_of_state(op, task, state, i), task.remaining, window[i + 1]);
}

/* In the forward pass, sets `result` to a row's output. In the backward pass, replaces `result`, the gradient of that
 * output, with the gradient of the weighted sums. */
template <bool BACKWARD>
INLINE void convolve_row(const lane_task &task, float epsilon, const float (&window)[CONVOLUTION_TAPS][VEC],
                         float (&result)[VEC])
{
    float sums[VEC], silus[VEC];
    UNROLLED
    for (int i = 0; i < VEC; i++) {
        sums[i] = task.biases[i];
        UNROLLED
        for (int tap = 0; tap < CONVOLUTION_TAPS; tap++)
            sums[i] = fmaf(task.weights[tap][i], window[tap][i], sums[i]);
        silus[i] = sums[i] * sigmoid(sums[i]);
    }
    float scale = task.normalized ? rsqrtf(head_mean(silus, silus, task.head_size) + epsilon) : 1;
    if (BACKWARD && task.normalized)
        head_norm_backward(silus, task.head_size, scale, result);
    UNROLLED
    for (int i = 0; i < VEC; i++)
        result[i] = BACKWARD ? result[i] * silu_derivative(sums[i]) : silus[i] * scale;
}

template <bool BACKWARD>
INLINE void convolve_chunk(const struct convolution &op, const lane_task &task, struct tensor results)
{
    float window[CONVOLUTION_TAPS][VEC];
    load_window(op, task, task.chunk.first_row, window);
    ROLLED
    for (int first = task.chunk.first_row, end = first + task.chunk.rows; first < end; first += BATCHED_ROWS) {
        MAIN_LOOP
        uint4 inputs[BATCHED_ROWS], gradients[BATCHED_ROWS];
        UNROLLED
        for (int i = 0; i < BATCHED_ROWS; i++) {
            int row = MIN(first + i, end - 1);
            inputs[i] = load_packed(bf16_row(op.x, row) + task.column, task.remaining);
            if constexpr (BACKWARD)
                gradients[i] = load_packed(bf16_row(results, row) + task.column, task.remaining);
        }
        UNROLLED
        for (int i = 0; i < BATCHED_ROWS; i++) {
            if (first + i >= end)
                return;
            float result[VEC];
            shift_window(window);
            unpack_vector(window[HISTORY], inputs[i]);
            if constexpr (BACKWARD)
                unpack_vector(result, gradients[i]);
            convolve_row<BACKWARD>(task, op.epsilon, window, result);
            store_vector(bf16_row(results, first + i) + task.column, task.remaining, result);
        }
    }
}

template <class Element> INLINE void add_vector(float (&sum)[VEC], const Element *from, int remaining)
{
    float term[VEC];
    load_vector(term, from, remaining);
    UNROLLED
    for (int i = 0; i < VEC; i++)
        sum[i] += term[i];
}

/* Adds to the window the rows of `dsums` that follow `row` in the prefix tree, on every branch and beyond cuts. The
 * nearest rows go to the window's last row. Since the convolution is linear, summing the branches lets them be treated
 * as one sequence. */
template <int DISTANCE>
INLINE void add_later_rows(const struct convolution &op, const lane_task &task, struct tensor dsums, int range, int row,
                           float (&window)[CONVOLUTION_TAPS][VEC])
{
    const struct scan_range *ranges = op.recurrence.ranges;
    bool at_end = row + 1 == ranges[range].first_row + ranges[range].rows;
    for (int next = at_end ? ranges[range].first_child : range; next >= 0;
         next = at_end ? ranges[next].next_sibling : -1) {
        int next_row = at_end ? ranges[next].first_row : row + 1;
        add_vector(window[CONVOLUTION_TAPS - DISTANCE], bf16_row(dsums, next_row) + task.column, task.remaining);
        if constexpr (DISTANCE < HISTORY)
            add_later_rows<DISTANCE + 1>(op, task, dsums, next, next_row, window);
    }
    if (float *beyond = scan_at_cut(op.states.carried_gradients, at_end ? ranges[range].outgoing_cut : -1)) {
        UNROLLED
        for (int i = 0; i <= HISTORY - DISTANCE; i++)
            add_vector(window[CONVOLUTION_TAPS - DISTANCE - i], row_of_state(op, task, beyond, i), task.remaining);
    }
}

/* Adds the first rows of `dsums` after each incoming cut to its gradient, range by range. */
INLINE void carry_gradients(const struct convolution &op, const lane_task &task, struct tensor dsums)
{
    ROLLED
    for (int index = 0; index < op.recurrence.tree_starts[1]; index++) {
        const struct scan_range &range = op.recurrence.ranges[index];
        float *gradient = scan_at_cut(op.states.carried_gradients, range.incoming_cut);
        if (!gradient)
            continue;
        float window[CONVOLUTION_TAPS][VEC] = {};
        load_vector(window[HISTORY], bf16_row(dsums, range.first_row) + task.column, task.remaining);
        add_later_rows<2>(op, task, dsums, index, range.first_row, window);
        UNROLLED
        for (int i = 0; i < HISTORY; i++) {
            add_vector(window[HISTORY - i], row_of_state(op, task, gradient, i), task.remaining);
            store_vector(row_of_state(op, task, gradient, i), task.remaining, window[HISTORY - i]);
        }
    }
}

/* Runs the convolution backward in time, from the gradient of the weighted sums to the gradient of x. */
INLINE void transposed_convolve_chunk(const struct convolution &op, const lane_task &task, struct tensor dsums)
{
    int first = task.chunk.first_row, last = first + task.chunk.rows - 1;
    float window[CONVOLUTION_TAPS][VEC] = {};
    add_later_rows<1>(op, task, dsums, task.chunk.range, last, window);
    ROLLED
    for (; last >= first; last -= BATCHED_ROWS) {
        MAIN_LOOP
        uint4 inputs[BATCHED_ROWS];
        UNROLLED
        for (int i = 0; i < BATCHED_ROWS; i++)
            inputs[i] = load_packed(bf16_row(dsums, MAX(last - i, first)) + task.column, task.remaining);
        UNROLLED
        for (int i = 0; i < BATCHED_ROWS; i++) {
            if (last - i < first)
                return;
            float dx[VEC] = {};
            shift_window(window);
            unpack_vector(window[HISTORY], inputs[i]);
            UNROLLED
            for (int j = 0; j < CONVOLUTION_TAPS * VEC; j++)
                dx[j % VEC] = fmaf(task.weights[j / VEC][j % VEC], window[j / VEC][j % VEC], dx[j % VEC]);
            store_vector(bf16_row(op.x, last - i) + task.column, task.remaining, dx);
        }
    }
}

static size_t subwarp_count(const struct convolution &op)
{
    return (size_t)op.recurrence.chunk_count * (size_t)subwarps_per_chunk(op.shape);
}

static size_t state_bytes(const struct convolution &op, int states)
{
    return HISTORY * (size_t)states * (size_t)op.x.width * sizeof(float);
}

/* Returns the bytes of a kernel that moves `tensors` tensors of the size of x, the weights and so many states. */
static size_t bytes_moved(const struct convolution &op, size_t tensors, int states)
{
    size_t weight_rows = CONVOLUTION_TAPS + (op.biases[0] ? 1 : 0);
    return tensors * tensor_bytes(op.x) + weight_rows * (size_t)op.x.width * sizeof(float) + state_bytes(op, states);
}

static void convolve(struct device *device, const struct convolution *host_op)
{
    const struct convolution op = *host_op;
    const struct recurrence &r = op.recurrence;
    size_t bytes = bytes_moved(op, 2, r.paged ? 2 * r.range_count : r.cuts.incoming + r.cuts.outgoing);
    for_each<LANES_PER_HEAD>(device, subwarp_count(op), bytes, [=] __device__(size_t item, int lane) {
        lane_task task = lane_task_of(op, item, lane);
        if (task.chunk.rows == 0)
            return;
        convolve_chunk<false>(op, task, op.y);
        save_state(op, task);
    });
}

static void convolve_backward(struct device *device, const struct convolution *host_op, struct tensor dy)
{
    const struct convolution op = *host_op;
    const struct cut_counts cuts = op.recurrence.cuts;
    size_t bytes = bytes_moved(op, 3, cuts.incoming);
    for_each<LANES_PER_HEAD>(device, subwarp_count(op), bytes, [=] __device__(size_t item, int lane) {
        lane_task task = lane_task_of(op, item, lane);
        if (task.chunk.rows > 0)
            convolve_chunk<true>(op, task, dy);
    });
    bytes = bytes_moved(op, 2, cuts.outgoing);
    for_each<LANES_PER_HEAD>(device, subwarp_count(op), bytes, [=] __device__(size_t item, int lane) {
        lane_task task = lane_task_of(op, item, lane);
        if (task.chunk.rows > 0)
            transposed_convolve_chunk(op, task, dy);
    });
    bytes = state_bytes(op, cuts.incoming) * 5 / 2; /* it reads bf16, and adds to fp32 */
    for_each<LANES_PER_HEAD>(
        device, cuts.incoming > 0 ? subwarps_per_chunk(op.shape) : 0, bytes,
        [=] __device__(size_t item, int lane) { carry_gradients(op, lane_task_of(op, item, lane), dy); });
}

void convolution_install(struct recurrence_ops *ops)
{
    ops->convolve = convolve;
    ops->convolve_backward = convolve_backward;
}
