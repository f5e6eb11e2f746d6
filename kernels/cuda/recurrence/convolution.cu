/* The short causal convolution before a delta rule, with its norms.
 *
 * A team of lanes takes one head through one chunk of rows, with the taps' inputs in registers. The backward pass has
 * two kernels: the first takes the gradient through the norm and SiLU, and the second through the taps. */
#include "kernels/cuda/recurrence/recurrence.cuh"

constexpr int EARLIER = CONVOLUTION_TAPS - 1;
constexpr int ROWS_AT_ONCE = 4; /* whose loads are in flight together */

/* One lane's channels in one chunk of rows. */
struct channel_strip {
    struct scan_chunk chunk;
    int column, left, head_size;
    bool normalized; /* the same for both teams of a warp, since q and k together have an even number of heads */
    float weights[CONVOLUTION_TAPS][CHUNK];
};

/* If the heads are odd in number, a team with nothing left keeps the last warp of each chunk whole. */
static inline ON_DEVICE int teams_per_chunk(struct delta_shape shape)
{
    return ROUND_UP(convolved_head_count(shape), WARP / HEAD_TEAM);
}

INLINE channel_strip strip_of(const struct convolution &op, size_t item, int lane)
{
    int teams = teams_per_chunk(op.shape), index = (int)(item % teams);
    struct convolved_head head = convolved_head_at(&op, index);
    channel_strip strip;
    strip.chunk = op.recurrence.chunks[item / teams];
    strip.column = head.first_channel + lane * CHUNK;
    strip.left = index < convolved_head_count(op.shape) ? head.size - lane * CHUNK : 0;
    strip.head_size = head.size;
    strip.normalized = head.normalized;
    UNROLLED
    for (int first = 0; first < CONVOLUTION_TAPS * CHUNK; first += CHUNK) {
        float some[CHUNK];
        load_chunk(some, head.weights + lane * CHUNK * CONVOLUTION_TAPS + first, strip.left * CONVOLUTION_TAPS - first);
        UNROLLED
        for (int i = 0; i < CHUNK; i++)
            strip.weights[i % CONVOLUTION_TAPS][(first + i) / CONVOLUTION_TAPS] = some[i];
    }
    return strip;
}

/* A window is the rows that the taps read. This makes room for a new last one. */
INLINE void shift_window(float (&window)[CONVOLUTION_TAPS][CHUNK])
{
    UNROLLED
    for (int i = 0; i < EARLIER * CHUNK; i++)
        window[i / CHUNK][i % CHUNK] = window[i / CHUNK + 1][i % CHUNK];
}

INLINE float *row_of_state(const struct convolution &op, const channel_strip &strip, int row)
{
    return op.recurrence.ranges[strip.chunk.range].states + op.state_offset + (size_t)row * op.x.width + strip.column;
}

/* Fills all but the first row of the window with the inputs that come before `row`. */
INLINE void load_window(const struct convolution &op, const channel_strip &strip, int row,
                        float (&window)[CONVOLUTION_TAPS][CHUNK])
{
    bool resumes = op.recurrence.ranges[strip.chunk.range].resumes;
    UNROLLED
    for (int i = 0; i < EARLIER; i++) {
        int source = scan_row_before(op.recurrence.ranges, strip.chunk.range, row, EARLIER - i);
        if (source < 0 && resumes)
            load_chunk(window[i + 1], row_of_state(op, strip, EARLIER + source), strip.left);
        else
            load_chunk(window[i + 1], bf16_row(op.x, MAX(source, 0)) + strip.column, source < 0 ? 0 : strip.left);
    }
}

/* The lanes that read a sequence's old state, which are those of its first chunk, also write the new one. */
INLINE void save_state(const struct convolution &op, const channel_strip &strip)
{
    const struct scan_range &range = op.recurrence.ranges[strip.chunk.range];
    if (!range.states || strip.chunk.first_row != range.first_row)
        return;
    float window[CONVOLUTION_TAPS][CHUNK];
    load_window(op, strip, range.first_row + range.rows, window);
    UNROLLED
    for (int i = 0; i < EARLIER; i++)
        store_chunk(row_of_state(op, strip, i), strip.left, window[i + 1]);
}

/* Going forward this sets `result` to a row's output. Going backward it takes `result` from the gradient of that
 * output to the gradient of the weighted sums. */
template <bool BACKWARD>
INLINE void activate_row(const channel_strip &strip, float epsilon, const float (&window)[CONVOLUTION_TAPS][CHUNK],
                         float (&result)[CHUNK])
{
    float sums[CHUNK] = {}, silus[CHUNK];
    UNROLLED
    for (int i = 0; i < CHUNK; i++) {
        UNROLLED
        for (int tap = 0; tap < CONVOLUTION_TAPS; tap++)
            sums[i] = fmaf(strip.weights[tap][i], window[tap][i], sums[i]);
        silus[i] = sums[i] * sigmoid(sums[i]);
    }
    float scale = strip.normalized ? rsqrtf(head_mean(silus, silus, strip.head_size) + epsilon) : 1;
    if (BACKWARD && strip.normalized)
        head_norm_backward(silus, strip.head_size, scale, result);
    UNROLLED
    for (int i = 0; i < CHUNK; i++)
        result[i] = BACKWARD ? result[i] * silu_derivative(sums[i]) : silus[i] * scale;
}

template <bool BACKWARD>
INLINE void activate_chunk(const struct convolution &op, const channel_strip &strip, struct tensor results)
{
    float window[CONVOLUTION_TAPS][CHUNK];
    load_window(op, strip, strip.chunk.first_row, window);
    ROLLED
    for (int first = strip.chunk.first_row, end = first + strip.chunk.rows; first < end; first += ROWS_AT_ONCE) {
        MAIN_LOOP
        uint4 inputs[ROWS_AT_ONCE], gradients[ROWS_AT_ONCE];
        UNROLLED
        for (int i = 0; i < ROWS_AT_ONCE; i++) {
            int row = MIN(first + i, end - 1);
            inputs[i] = load_bits(bf16_row(op.x, row) + strip.column, strip.left);
            if constexpr (BACKWARD)
                gradients[i] = load_bits(bf16_row(results, row) + strip.column, strip.left);
        }
        UNROLLED
        for (int i = 0; i < ROWS_AT_ONCE; i++) {
            if (first + i >= end)
                return;
            float result[CHUNK];
            shift_window(window);
            widen_bits(window[EARLIER], inputs[i]);
            if constexpr (BACKWARD)
                widen_bits(result, gradients[i]);
            activate_row<BACKWARD>(strip, op.epsilon, window, result);
            store_chunk(bf16_row(results, first + i) + strip.column, strip.left, result);
        }
    }
}

/* Adds to the window the rows of `dsums` that descend from a row, the nearest ones to its last. Since the taps are
 * linear, the branches of a tree then count as one. */
template <int DISTANCE>
INLINE void add_later_rows(const struct scan_range *ranges, const channel_strip &strip, struct tensor dsums, int range,
                           int row, float (&window)[CONVOLUTION_TAPS][CHUNK])
{
    bool at_end = row + 1 == ranges[range].first_row + ranges[range].rows;
    for (int next = at_end ? ranges[range].first_child : range; next >= 0;
         next = at_end ? ranges[next].next_sibling : -1) {
        int next_row = at_end ? ranges[next].first_row : row + 1;
        float later[CHUNK];
        load_chunk(later, bf16_row(dsums, next_row) + strip.column, strip.left);
        UNROLLED
        for (int i = 0; i < CHUNK; i++)
            window[CONVOLUTION_TAPS - DISTANCE][i] += later[i];
        if constexpr (DISTANCE < EARLIER)
            add_later_rows<DISTANCE + 1>(ranges, strip, dsums, next, next_row, window);
    }
}

/* The same convolution backward in time, from the gradient of the weighted sums to that of x. */
INLINE void transpose_chunk(const struct convolution &op, const channel_strip &strip, struct tensor dsums)
{
    int first = strip.chunk.first_row, last = first + strip.chunk.rows - 1;
    float window[CONVOLUTION_TAPS][CHUNK] = {};
    add_later_rows<1>(op.recurrence.ranges, strip, dsums, strip.chunk.range, last, window);
    ROLLED
    for (; last >= first; last -= ROWS_AT_ONCE) {
        MAIN_LOOP
        uint4 inputs[ROWS_AT_ONCE];
        UNROLLED
        for (int i = 0; i < ROWS_AT_ONCE; i++)
            inputs[i] = load_bits(bf16_row(dsums, MAX(last - i, first)) + strip.column, strip.left);
        UNROLLED
        for (int i = 0; i < ROWS_AT_ONCE; i++) {
            if (last - i < first)
                return;
            float dx[CHUNK] = {};
            shift_window(window);
            widen_bits(window[EARLIER], inputs[i]);
            UNROLLED
            for (int j = 0; j < CONVOLUTION_TAPS * CHUNK; j++)
                dx[j % CHUNK] = fmaf(strip.weights[j / CHUNK][j % CHUNK], window[j / CHUNK][j % CHUNK], dx[j % CHUNK]);
            store_chunk(bf16_row(op.x, last - i) + strip.column, strip.left, dx);
        }
    }
}

static size_t team_count(const struct convolution &op)
{
    return (size_t)op.recurrence.chunk_count * (size_t)teams_per_chunk(op.shape);
}

/* For a kernel that moves `tensors` tensors like x. */
static size_t bytes_moved(const struct convolution &op, size_t tensors)
{
    size_t state_rows = op.recurrence.paged ? 2 * EARLIER * (size_t)op.recurrence.range_count : 0;
    return tensors * tensor_bytes(op.x) + (CONVOLUTION_TAPS + state_rows) * (size_t)op.x.width * sizeof(float);
}

static void convolve(struct device *device, const struct convolution *given)
{
    const struct convolution op = *given;
    for_each<HEAD_TEAM>(device, team_count(op), bytes_moved(op, 2), [=] __device__(size_t item, int lane) {
        channel_strip strip = strip_of(op, item, lane);
        if (strip.chunk.rows == 0)
            return;
        activate_chunk<false>(op, strip, op.y);
        save_state(op, strip);
    });
}

static void convolve_backward(struct device *device, const struct convolution *given, struct tensor dy)
{
    const struct convolution op = *given;
    for_each<HEAD_TEAM>(device, team_count(op), bytes_moved(op, 3), [=] __device__(size_t item, int lane) {
        channel_strip strip = strip_of(op, item, lane);
        if (strip.chunk.rows > 0)
            activate_chunk<true>(op, strip, dy);
    });
    for_each<HEAD_TEAM>(device, team_count(op), bytes_moved(op, 2), [=] __device__(size_t item, int lane) {
        channel_strip strip = strip_of(op, item, lane);
        if (strip.chunk.rows > 0)
            transpose_chunk(op, strip, dy);
    });
}

static size_t convolution_workspace(const struct device *, const struct convolution *, bool)
{
    return 0;
}

void convolution_install(struct recurrence_ops *ops)
{
    ops->convolution_workspace = convolution_workspace;
    ops->convolve = convolve;
    ops->convolve_backward = convolve_backward;
}
