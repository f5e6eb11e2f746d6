/* Steps 2 and 3 of delta_backward.cuh, which go from chunk to chunk.
 *
 * A warp keeps 16 rows of S' or G' as sums in registers. Everything is transposed, so that each product's result is the
 * left operand of the next, and the warps of a block share only what they read. */
#include "kernels/cuda/recurrence/delta_backward.cuh"

constexpr int THREADS = 128, COLUMNS = THREADS / WARP * SIDE;

using value_tile = swizzled_tile<SCAN_CHUNK, COLUMNS>;

/* What a block works on, and which square of its columns a warp has. */
struct scan_task {
    int index, head, first_column, square;
    bool has_columns;
};

INLINE scan_task task_of(const struct delta_rule &op)
{
    int strips = CEIL_DIV(op.shape.value_size, COLUMNS), heads = op.shape.heads.queries, block = (int)blockIdx.x;
    scan_task task = {block / strips / heads, block / strips % heads, block % strips * COLUMNS,
                      (int)threadIdx.x / WARP};
    task.has_columns = task.first_column + task.square * SIDE < slice_count(op) * SLICE_VALUES;
    return task;
}

/* Chunk `i` of a range, without a load. */
INLINE struct scan_chunk chunk_of(const struct scan_range &range, int i)
{
    return {range.first_row + i * SCAN_CHUNK, MIN(range.rows - i * SCAN_CHUNK, SCAN_CHUNK)};
}

template <int KEYS> struct warp_state {
    static constexpr int SQUARES = KEYS / SIDE;
    square_sums squares[SQUARES];

    /* A fork is in the order of the registers, so each thread reads only what it or its like has written. */
    INLINE float4 *in_fork(const delta_backward &pass, const scan_task &task, int fork) const
    {
        size_t first_value =
            ((size_t)fork * pass.op.shape.heads.queries + task.head) * slice_count(pass.op) * SLICE_VALUES +
            task.first_column + task.square * SIDE;
        return (float4 *)(pass.forks + first_value * KEYS) + threadIdx.x % WARP;
    }

    INLINE void add_fork(const delta_backward &pass, const scan_task &task, int fork)
    {
        const float4 *from = in_fork(pass, task, fork);
        UNROLLED
        for (int i = 0; i < 2 * SQUARES; i++) {
            float4 four = from[i * WARP];
            float(&sums)[4] = squares[i / 2].halves[i % 2];
            sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
        }
    }

    INLINE void store_fork(const delta_backward &pass, const scan_task &task, int fork) const
    {
        float4 *to = in_fork(pass, task, fork);
        UNROLLED
        for (int i = 0; i < 2 * SQUARES; i++) {
            const float(&sums)[4] = squares[i / 2].halves[i % 2];
            to[i * WARP] = {sums[0], sums[1], sums[2], sums[3]};
        }
    }

    /* Rounds the state, and stores it as a chunk's S or G. */
    INLINE void record(const delta_backward &pass, const scan_task &task, bf16 *all, int chunk,
                       square_operand (&packed)[SQUARES])
    {
        int column = task.first_column + task.square * SIDE;
        state_slice<KEYS> &slice = pass.slice_of<KEYS>(all, chunk, task.head, column / SLICE_VALUES);
        UNROLLED
        for (int i = 0; i < SQUARES; i++) {
            packed[i] = squares[i].packed();
            store_square(slice, column % SLICE_VALUES / SIDE, i, packed[i]);
        }
    }

    INLINE void decay(const chunk_gates &gates)
    {
        float factor = gates.from_start[SCAN_CHUNK - 1];
        UNROLLED
        for (int i = 0; i < SQUARES; i++)
            squares[i].map([&](float x, int, int) { return factor * x; });
    }

    INLINE void add_product(const square_operand (&left)[CHUNK_SQUARES], swizzled_tile<SCAN_CHUNK, KEYS> &right)
    {
        UNROLLED
        for (int step = 0; step < CHUNK_SQUARES; step++) {
            UNROLLED
            for (int i = 0; i < SQUARES; i++)
                squares[i].add_product(left[step], right_square(right, step, i));
        }
    }
};

template <int KEYS> struct states_stage {
    swizzled_tile<SCAN_CHUNK, KEYS> k;
    value_tile deltas;
    chunk_gates gates;
};

template <int KEYS> INLINE void advance_state(states_stage<KEYS> &stage, int square, warp_state<KEYS> &state)
{
    square_operand scaled[CHUNK_SQUARES];
    UNROLLED
    for (int i = 0; i < CHUNK_SQUARES; i++) {
        square_sums deltas = sums_of(left_transposed(stage.deltas, i, square));
        deltas.map(
            [&](float x, int, int j) { return x * (stage.gates.to_end[i * SIDE + j] * stage.gates.b[i * SIDE + j]); });
        scaled[i] = deltas.packed();
    }
    state.decay(stage.gates);
    state.add_product(scaled, stage.k);
}

/* In both scans the stages take turns even from one range to the next, so that a range's first copy needs no barrier.
 */
template <int KEYS> static __global__ void THREADS_IN_BLOCK(THREADS) delta_states(delta_backward pass, bool inner)
{
    const struct delta_rule &op = pass.op;
    const scan_task task = task_of(op);
    auto &stages = shared<states_stage<KEYS>[2]>();
    int turn = 0;
    for_ranges<false>(op.recurrence, inner, task.index, [&](const struct scan_range &range) {
        auto fetch = [&](int i) {
            struct scan_chunk chunk = chunk_of(range, i);
            fill_tile_async<THREADS>(stages[turn].k, key_columns(op, op.k, task.head), chunk.first_row, chunk.rows);
            fill_tile_async<THREADS>(stages[turn].deltas, value_columns(op, op.deltas, task.head, task.first_column),
                                     chunk.first_row, chunk.rows);
            copy_whole_async<THREADS>(stages[turn].gates, pass.factors_of(range.first_chunk + i, task.head).gates);
            cp_async_commit();
        };
        fetch(0);
        warp_state<KEYS> state = {};
        if (task.has_columns && range.parent >= 0)
            state.add_fork(pass, task, op.recurrence.ranges[range.parent].slot);
        ROLLED
        for (int i = 0, count = CEIL_DIV(range.rows, SCAN_CHUNK); i < count; i++) {
            MAIN_LOOP
            cp_async_wait<0>();
            __syncthreads();
            turn ^= 1;
            if (i + 1 < count)
                fetch(i + 1);
            if (task.has_columns) {
                square_operand packed[KEYS / SIDE];
                state.record(pass, task, pass.states, range.first_chunk + i, packed);
                advance_state(stages[turn ^ 1], task.square, state);
            }
        }
        if (task.has_columns && inner)
            state.store_fork(pass, task, range.slot);
    });
}

template <int KEYS> struct gradients_stage {
    swizzled_tile<SCAN_CHUNK, KEYS> k;
    value_tile values; /* dO, which each warp replaces with dV in its own columns */
    chunk_factors factors;
};

/* There is room for only one tile of Q, which is needed last, and arrives while the rest of its chunk is computed. */
template <int KEYS> struct gradients_shared {
    gradients_stage<KEYS> stages[2];
    swizzled_tile<SCAN_CHUNK, KEYS> q;
};

/* dV' = (dO' P + G' K' diag(e)) T, in which P and T are lower triangular. */
template <int KEYS>
INLINE void value_gradients(gradients_stage<KEYS> &stage, const square_operand (&g)[KEYS / SIDE],
                            const square_operand (&dout)[CHUNK_SQUARES], square_sums (&dv)[CHUNK_SQUARES])
{
    square_sums direct[CHUNK_SQUARES] = {};
    UNROLLED
    for (int step = 0; step < KEYS / SIDE; step++) {
        UNROLLED
        for (int j = 0; j < CHUNK_SQUARES; j++)
            direct[j].add_product(g[step], right_transposed(stage.k, j, step));
    }
    UNROLLED
    for (int i = 0; i < CHUNK_SQUARES; i++) {
        direct[i].map([&](float x, int, int j) { return x * stage.factors.gates.to_end[i * SIDE + j]; });
        UNROLLED
        for (int j = 0; j <= i; j++)
            direct[j].add_product(dout[i], right_square(stage.factors.p, i, j));
    }
    UNROLLED
    for (int i = CHUNK_SQUARES - 1; i >= 0; i--) {
        square_operand packed = direct[i].packed();
        UNROLLED
        for (int j = 0; j <= i; j++)
            dv[j].add_product(packed, right_transposed(stage.factors.t_transposed, j, i));
    }
}

/* All of a chunk's work but the product with Q, whose left operand it leaves in `dout`. */
template <int KEYS>
INLINE void retreat_gradient(gradients_stage<KEYS> &stage, int square, float scale,
                             const square_operand (&g)[KEYS / SIDE], warp_state<KEYS> &state,
                             square_operand (&dout)[CHUNK_SQUARES])
{
    const chunk_gates &gates = stage.factors.gates;
    square_sums dv[CHUNK_SQUARES] = {};
    square_operand scaled[CHUNK_SQUARES];
    UNROLLED
    for (int i = 0; i < CHUNK_SQUARES; i++)
        dout[i] = left_transposed(stage.values, i, square);
    value_gradients(stage, g, dout, dv);
    __syncwarp(); /* for the memory model: mma has made every lane read the values that are overwritten below */
    UNROLLED
    for (int i = 0; i < CHUNK_SQUARES; i++) {
        square_sums wide = sums_of(dout[i]);
        wide.map([&](float x, int, int j) { return x * (scale * gates.from_start[i * SIDE + j]); });
        dout[i] = wide.packed();
        square_operand unscaled = dv[i].packed();
        dv[i].map([&](float x, int, int j) { return -x * gates.from_start[i * SIDE + j]; });
        scaled[i] = dv[i].packed();
        UNROLLED
        for (int item = 0; item < 8; item++)
            *stage.values.at(i * SIDE + pair_column(item / 2) + item % 2, square * SIDE + pair_row(item / 2)) =
                (bf16)(unscaled.pairs[item / 2] >> item % 2 * 16);
    }
    state.decay(gates);
    state.add_product(scaled, stage.k);
}

INLINE void store_values(value_tile &tile, struct tensor to, struct scan_chunk chunk)
{
    constexpr int ACROSS = COLUMNS / CHUNK;
    int column = (int)threadIdx.x % ACROSS * CHUNK;
    ROLLED
    for (int row = (int)threadIdx.x / ACROSS; row < chunk.rows; row += THREADS / ACROSS)
        store_bits(bf16_row(to, chunk.first_row + row) + column, to.width - column,
                   *(const uint4 *)tile.at(row, column));
}

template <int KEYS>
static __global__ void THREADS_IN_BLOCK(THREADS) delta_state_gradients(delta_backward pass, bool inner)
{
    const struct delta_rule &op = pass.op;
    const struct scan_range *ranges = op.recurrence.ranges;
    const scan_task task = task_of(op);
    gradients_shared<KEYS> &s = shared<gradients_shared<KEYS>>();
    int turn = 0;
    for_ranges<true>(op.recurrence, inner, task.index, [&](const struct scan_range &range) {
        auto fetch = [&](int i) {
            struct scan_chunk chunk = chunk_of(range, i);
            gradients_stage<KEYS> &stage = s.stages[turn];
            fill_tile_async<THREADS>(stage.k, key_columns(op, op.k, task.head), chunk.first_row, chunk.rows);
            fill_tile_async<THREADS>(stage.values, value_columns(op, pass.d.out, task.head, task.first_column),
                                     chunk.first_row, chunk.rows);
            copy_whole_async<THREADS>(stage.factors, pass.factors_of(range.first_chunk + i, task.head));
        };
        int last = (range.rows - 1) / SCAN_CHUNK;
        fetch(last);
        cp_async_commit();
        warp_state<KEYS> state = {};
        for (int child = range.first_child; task.has_columns && child >= 0; child = ranges[child].next_sibling)
            state.add_fork(pass, task, ranges[child].branch);
        ROLLED
        for (int i = last; i >= 0; i--) {
            MAIN_LOOP
            gradients_stage<KEYS> &stage = s.stages[turn];
            struct scan_chunk chunk = chunk_of(range, i);
            cp_async_wait<0>();
            __syncthreads();
            fill_tile_async<THREADS>(s.q, key_columns(op, op.q, task.head), chunk.first_row, chunk.rows);
            cp_async_commit();
            turn ^= 1;
            if (i > 0)
                fetch(i - 1);
            cp_async_commit();

            square_operand g[KEYS / SIDE], dout[CHUNK_SQUARES] = {};
            if (task.has_columns) {
                state.record(pass, task, pass.gradients, range.first_chunk + i, g);
                retreat_gradient(stage, task.square, output_scale(op), g, state, dout);
            }
            cp_async_wait<1>();
            __syncthreads();
            if (task.has_columns)
                state.add_product(dout, s.q);
            store_values(stage.values, value_columns(op, pass.d.v, task.head, task.first_column), chunk);
        }
        if (task.has_columns && range.parent >= 0)
            state.store_fork(pass, task, range.branch);
    });
}

static size_t block_count(const struct delta_rule &op, const scan_phase &phase)
{
    return phase.tasks * (size_t)op.shape.heads.queries * (size_t)CEIL_DIV(op.shape.value_size, COLUMNS);
}

template <int KEYS> static void scan_states(struct device *device, const delta_backward &pass, bool inner)
{
    const struct delta_rule &op = pass.op;
    scan_phase phase = phase_of(op, inner);
    size_t items = sliced_state_items(op), heads = (size_t)op.shape.heads.queries;
    size_t bytes = phase.rows * (key_row_bytes(op) + value_row_bytes(op)) +
                   phase.chunks * (heads * sizeof(chunk_gates) + items * sizeof(bf16)) +
                   phase.slots * items * sizeof(float);
    launch(device, delta_states<KEYS>, {block_count(op, phase), THREADS, 2 * sizeof(states_stage<KEYS>)}, bytes, pass,
           inner);
}

template <int KEYS> static void scan_gradients(struct device *device, const delta_backward &pass, bool inner)
{
    const struct delta_rule &op = pass.op;
    scan_phase phase = phase_of(op, inner);
    size_t items = sliced_state_items(op), heads = (size_t)op.shape.heads.queries;
    size_t children = inner ? (size_t)(op.recurrence.range_count - op.recurrence.tree_count) : 0;
    size_t bytes = 2 * phase.rows * (key_row_bytes(op) + value_row_bytes(op)) +
                   phase.chunks * (heads * sizeof(chunk_factors) + items * sizeof(bf16)) +
                   (phase.branches + children) * items * sizeof(float);
    launch(device, delta_state_gradients<KEYS>, {block_count(op, phase), THREADS, sizeof(gradients_shared<KEYS>)},
           bytes, pass, inner);
}

void delta_scan_states(struct device *device, const delta_backward &pass)
{
    auto scan = padded_keys(pass.op) == FEW_KEYS ? scan_states<FEW_KEYS> : scan_states<LARGEST_STATE>;
    scan(device, pass, true);
    scan(device, pass, false);
}

void delta_scan_gradients(struct device *device, const delta_backward &pass)
{
    auto scan = padded_keys(pass.op) == FEW_KEYS ? scan_gradients<FEW_KEYS> : scan_gradients<LARGEST_STATE>;
    scan(device, pass, false);
    scan(device, pass, true);
}
