/* Steps 2 and 3 of scan_backward.cuh: the scans from chunk to chunk, of the state forward in time and of its gradient
 * backward in time.
 *
 * A block takes COLUMNS value columns of one head through a tree's inner ranges, or through one leaf. Each warp keeps
 * 16 rows of S' or G' in accumulators. Everything is transposed, so that each matmul's result is the A operand of the
 * next, and the warps of a block share only their inputs.
 *
 * Several ranges that run in parallel may have the same incoming cut. So they leave their earliest G in the workspace,
 * as all branches do, and a last kernel adds those to the cuts' gradients in order. */
#include "kernels/cuda/recurrence/scan_backward.cuh"

constexpr int THREADS = 128, COLUMNS = THREADS / WARP * FRAGMENT;

using value_tile = swizzled_tile<SCAN_CHUNK, COLUMNS>;

/* A block's task (a tree or a range), head and first value column, and which fragment of the block's columns this warp
 * takes. */
struct scan_task {
    int index, head, first_column, fragment;
    bool has_columns;
};

INLINE scan_task task_of(const struct scan &op)
{
    int column_blocks = CEIL_DIV(op.shape.value_size, COLUMNS), heads = op.shape.heads.queries, block = (int)blockIdx.x;
    scan_task task = {block / column_blocks / heads, block / column_blocks % heads, block % column_blocks * COLUMNS,
                      (int)threadIdx.x / WARP};
    task.has_columns = task.first_column + task.fragment * FRAGMENT < v_block_count(op.shape) * BLOCK_V;
    return task;
}

/* Returns chunk `i` of a range, without a load from the list of chunks. */
INLINE struct scan_chunk chunk_of(const struct scan_range &range, int i)
{
    return {range.first_row + i * SCAN_CHUNK, MIN(range.rows - i * SCAN_CHUNK, SCAN_CHUNK)};
}

/* A warp's 16 rows of S' or G'. */
template <int KEY_SIZE> struct warp_state {
    static constexpr int FRAGMENTS = KEY_SIZE / FRAGMENT;
    acc_fragment fragments[FRAGMENTS];

    /* A branch state is stored in register order, so a thread reads only what the thread in the same position wrote:
     * itself, or its counterpart in an earlier launch. */
    INLINE float4 *branch_state_at(const scan_backward_params &params, const scan_task &task, int index) const
    {
        size_t first_value =
            ((size_t)index * params.op.shape.heads.queries + task.head) * v_block_count(params.op.shape) * BLOCK_V +
            task.first_column + task.fragment * FRAGMENT;
        return (float4 *)(params.branch_states + first_value * KEY_SIZE) + threadIdx.x % WARP;
    }

    INLINE void add_branch_state(const scan_backward_params &params, const scan_task &task, int index)
    {
        const float4 *from = branch_state_at(params, task, index);
        UNROLLED
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
            float4 loaded = from[i * WARP];
            float(&acc)[4] = fragments[i / 2].halves[i % 2];
            acc[0] += loaded.x, acc[1] += loaded.y, acc[2] += loaded.z, acc[3] += loaded.w;
        }
    }

    INLINE void store_branch_state(const scan_backward_params &params, const scan_task &task, int index) const
    {
        float4 *to = branch_state_at(params, task, index);
        UNROLLED
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
            const float(&acc)[4] = fragments[i / 2].halves[i % 2];
            to[i * WARP] = {acc[0], acc[1], acc[2], acc[3]};
        }
    }

    /* Calls body(the lane's two values, their address) for all that lie inside the state or gradient of a cut. */
    template <class Body>
    INLINE void for_each_pair(const struct scan &op, const scan_task &task, float *at_cut, Body body)
    {
        const state_layout layout(op.shape);
        int first_column = task.first_column + task.fragment * FRAGMENT;
        UNROLLED
        for (int i = 0; i < 4 * FRAGMENTS; i++) {
            int key = i / 4 * FRAGMENT + pair_column(i % 4), column = first_column + pair_row(i % 4);
            if (i / 4 * FRAGMENT < layout.keys && first_column < layout.columns)
                body(&fragments[i / 4].at(i % 4, 0),
                     (float2 *)((float4 *)at_cut + layout.float4_index(task.head, key, column)) + key % 4 / 2);
        }
    }

    /* Adds a cut's row of `carried` or of `carried_gradients`, unless the cut is -1. */
    INLINE void add_carried(const struct scan &op, const scan_task &task, struct tensor carried, int cut)
    {
        if (cut >= 0)
            for_each_pair(op, task, scan_at_cut(carried, cut), [](float *values, const float2 *from) {
                float2 loaded = *from;
                values[0] += loaded.x, values[1] += loaded.y;
            });
    }

    /* Rounds the state to bf16 in `packed`, and stores it as a chunk's S or G. */
    INLINE void save_for_chunk(const scan_backward_params &params, const scan_task &task, bf16 *all, int chunk,
                               operand_fragment (&packed)[FRAGMENTS])
    {
        int column = task.first_column + task.fragment * FRAGMENT;
        state_block<KEY_SIZE> &v_block = params.state_block_of<KEY_SIZE>(all, chunk, task.head, column / BLOCK_V);
        UNROLLED
        for (int i = 0; i < FRAGMENTS; i++) {
            packed[i] = fragments[i].packed();
            store_fragment(v_block, column % BLOCK_V / FRAGMENT, i, packed[i]);
        }
    }

    INLINE void decay(const chunk_gates &gates)
    {
        float factor = gates.decay_from_start[SCAN_CHUNK - 1];
        UNROLLED
        for (int i = 0; i < FRAGMENTS; i++)
            fragments[i].map([&](float x, int, int) { return factor * x; });
    }

    INLINE void add_matmul(const operand_fragment (&a)[CHUNK_FRAGMENTS], swizzled_tile<SCAN_CHUNK, KEY_SIZE> &b)
    {
        UNROLLED
        for (int step = 0; step < CHUNK_FRAGMENTS; step++) {
            UNROLLED
            for (int i = 0; i < FRAGMENTS; i++)
                fragments[i].add_matmul(a[step], load_b(b, step, i));
        }
    }
};

template <int KEY_SIZE> struct states_stage {
    swizzled_tile<SCAN_CHUNK, KEY_SIZE> k;
    value_tile deltas;
    chunk_gates gates;
};

/* Computes next S' = f[last] S' + D' diag(e b) K. */
template <int KEY_SIZE>
INLINE void advance_state(states_stage<KEY_SIZE> &stage, int fragment, warp_state<KEY_SIZE> &state)
{
    operand_fragment scaled[CHUNK_FRAGMENTS];
    UNROLLED
    for (int i = 0; i < CHUNK_FRAGMENTS; i++) {
        acc_fragment deltas = to_acc(load_a_transposed(stage.deltas, i, fragment));
        deltas.map([&](float x, int, int j) {
            return x * (stage.gates.decay_to_end[i * FRAGMENT + j] * stage.gates.b[i * FRAGMENT + j]);
        });
        scaled[i] = deltas.packed();
    }
    state.decay(stage.gates);
    state.add_matmul(scaled, stage.k);
}

/* In both scans the two stages keep alternating from one range to the next, so that a range's first copy needs no
 * barrier. */
template <int KEY_SIZE>
static __global__ void LAUNCH_BOUNDS(THREADS) scan_states_kernel(scan_backward_params params, bool inner)
{
    const struct scan &op = params.op;
    const scan_task task = task_of(op);
    auto &stages = shared<states_stage<KEY_SIZE>[2]>();
    int buffer = 0;
    for_each_range<false>(op.recurrence, inner, task.index, [&](const struct scan_range &range) {
        auto prefetch = [&](int i) {
            struct scan_chunk chunk = chunk_of(range, i);
            fill_tile_async<THREADS>(stages[buffer].k, key_columns(op, op.k, task.head), chunk.first_row, chunk.rows);
            fill_tile_async<THREADS>(stages[buffer].deltas, value_columns(op, op.deltas, task.head, task.first_column),
                                     chunk.first_row, chunk.rows);
            copy_struct_async<THREADS>(stages[buffer].gates,
                                       params.intra_chunk_of(range.first_chunk + i, task.head).gates);
            cp_async_commit();
        };
        prefetch(0);
        warp_state<KEY_SIZE> state = {};
        if (task.has_columns && range.parent >= 0)
            state.add_branch_state(params, task, op.recurrence.ranges[range.parent].slot);
        state.add_carried(op, task, op.states.carried, range.incoming_cut);
        ROLLED
        for (int i = 0, count = CEIL_DIV(range.rows, SCAN_CHUNK); i < count; i++) {
            MAIN_LOOP
            cp_async_wait<0>();
            __syncthreads();
            buffer ^= 1;
            if (i + 1 < count)
                prefetch(i + 1);
            if (task.has_columns) {
                operand_fragment packed[KEY_SIZE / FRAGMENT];
                state.save_for_chunk(params, task, params.states, range.first_chunk + i, packed);
                advance_state(stages[buffer ^ 1], task.fragment, state);
            }
        }
        if (task.has_columns && inner)
            state.store_branch_state(params, task, range.slot);
    });
}

template <int KEY_SIZE> struct gradients_stage {
    swizzled_tile<SCAN_CHUNK, KEY_SIZE> k;
    value_tile values; /* dO, which each warp replaces with dV in its own columns */
    intra_chunk intra;
};

/* Shared memory has room for only one tile of Q. That tile is needed last, and arrives while the rest of its chunk is
 * computed. */
template <int KEY_SIZE> struct gradients_shared {
    gradients_stage<KEY_SIZE> stages[2];
    swizzled_tile<SCAN_CHUNK, KEY_SIZE> q;
};

/* Computes dV' = (dO' P + G' K' diag(e)) T, where P and T are lower triangular. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void value_gradients(gradients_stage<KEY_SIZE> &stage, const operand_fragment (&g)[KEY_SIZE / FRAGMENT],
                            const operand_fragment (&dout)[CHUNK_FRAGMENTS], acc_fragment (&dv)[CHUNK_FRAGMENTS])
{
    acc_fragment before_t[CHUNK_FRAGMENTS] = {};
    UNROLLED
    for (int step = 0; step < KEY_SIZE / FRAGMENT; step++) {
        UNROLLED
        for (int j = 0; j < CHUNK_FRAGMENTS; j++)
            before_t[j].add_matmul(g[step], load_b_transposed(stage.k, j, step));
    }
    UNROLLED
    for (int i = 0; i < CHUNK_FRAGMENTS; i++) {
        before_t[i].map([&](float x, int, int j) { return x * stage.intra.gates.decay_to_end[i * FRAGMENT + j]; });
        UNROLLED
        for (int j = 0; j <= i; j++)
            before_t[j].add_matmul(dout[i], load_b(stage.intra.p, i, j));
    }
    UNROLLED
    for (int i = CHUNK_FRAGMENTS - 1; i >= 0; i--) {
        if constexpr (RULE == SCAN_DELTA) {
            operand_fragment packed = before_t[i].packed();
            UNROLLED
            for (int j = 0; j <= i; j++)
                dv[j].add_matmul(packed, load_b_transposed(stage.intra.t_transposed, j, i));
        } else {
            dv[i] = before_t[i];
            dv[i].map([&](float x, int, int j) { return x * stage.intra.gates.b[i * FRAGMENT + j]; });
        }
    }
}

/* Computes a chunk's dV, and takes G back through the chunk, except for the term with Q. The A operand of that term is
 * left in `dout`. */
template <scan_rule RULE, int KEY_SIZE>
INLINE void step_gradient_back(gradients_stage<KEY_SIZE> &stage, int fragment, output_factors factors,
                               const operand_fragment (&g)[KEY_SIZE / FRAGMENT], warp_state<KEY_SIZE> &state,
                               operand_fragment (&dout)[CHUNK_FRAGMENTS])
{
    const chunk_gates &gates = stage.intra.gates;
    acc_fragment dv[CHUNK_FRAGMENTS] = {};
    operand_fragment scaled[CHUNK_FRAGMENTS];
    UNROLLED
    for (int i = 0; i < CHUNK_FRAGMENTS; i++)
        dout[i] = load_a_transposed(stage.values, i, fragment);
    value_gradients<RULE>(stage, g, dout, dv);
    __syncwarp(); /* for the memory model: all lanes have read the dO that is overwritten below, as mma ensures */
    UNROLLED
    for (int i = 0; i < CHUNK_FRAGMENTS; i++) {
        acc_fragment scaled_dout = to_acc(dout[i]);
        if constexpr (RULE == SCAN_MAMBA)
            dv[i].add_scaled(factors.skip, scaled_dout);
        scaled_dout.map(
            [&](float x, int, int j) { return x * (factors.scale * gates.decay_from_start[i * FRAGMENT + j]); });
        dout[i] = scaled_dout.packed();
        operand_fragment unscaled = dv[i].packed();
        dv[i].map([&](float x, int, int j) { return -x * gates.decay_from_start[i * FRAGMENT + j]; });
        scaled[i] = dv[i].packed();
        UNROLLED
        for (int element = 0; element < 8; element++)
            *stage.values.at(i * FRAGMENT + pair_column(element / 2) + element % 2,
                             fragment * FRAGMENT + pair_row(element / 2)) =
                (bf16)(unscaled.pairs[element / 2] >> element % 2 * 16);
    }
    state.decay(gates);
    if constexpr (RULE == SCAN_DELTA)
        state.add_matmul(scaled, stage.k);
}

INLINE void store_values(value_tile &tile, struct tensor to, struct scan_chunk chunk)
{
    constexpr int ROW_VECTORS = COLUMNS / VEC;
    int column = (int)threadIdx.x % ROW_VECTORS * VEC;
    ROLLED
    for (int row = (int)threadIdx.x / ROW_VECTORS; row < chunk.rows; row += THREADS / ROW_VECTORS)
        store_packed(bf16_row(to, chunk.first_row + row) + column, to.width - column,
                     *(const uint4 *)tile.at(row, column));
}

template <int KEY_SIZE, scan_rule RULE>
static __global__ void LAUNCH_BOUNDS(THREADS) scan_state_gradients_kernel(scan_backward_params params, bool inner)
{
    const struct scan &op = params.op;
    const struct scan_range *ranges = op.recurrence.ranges;
    const scan_task task = task_of(op);
    const output_factors factors = output_factors_of<RULE>(op, task.head);
    gradients_shared<KEY_SIZE> &smem = shared<gradients_shared<KEY_SIZE>>();
    int buffer = 0;
    for_each_range<true>(op.recurrence, inner, task.index, [&](const struct scan_range &range) {
        auto prefetch = [&](int i) {
            struct scan_chunk chunk = chunk_of(range, i);
            gradients_stage<KEY_SIZE> &stage = smem.stages[buffer];
            fill_tile_async<THREADS>(stage.k, key_columns(op, op.k, task.head), chunk.first_row, chunk.rows);
            fill_tile_async<THREADS>(stage.values, value_columns(op, params.d.out, task.head, task.first_column),
                                     chunk.first_row, chunk.rows);
            const intra_chunk &intra = params.intra_chunk_of(range.first_chunk + i, task.head);
            copy_struct_async<THREADS>(stage.intra.p, intra.p);
            copy_struct_async<THREADS>(stage.intra.gates, intra.gates);
            if constexpr (RULE == SCAN_DELTA)
                copy_struct_async<THREADS>(stage.intra.t_transposed, intra.t_transposed);
        };
        int last = (range.rows - 1) / SCAN_CHUNK;
        prefetch(last);
        cp_async_commit();
        warp_state<KEY_SIZE> state = {};
        for (int child = range.first_child; task.has_columns && child >= 0; child = ranges[child].next_sibling)
            state.add_branch_state(params, task, ranges[child].branch);
        state.add_carried(op, task, op.states.carried_gradients, range.outgoing_cut);
        ROLLED
        for (int i = last; i >= 0; i--) {
            MAIN_LOOP
            gradients_stage<KEY_SIZE> &stage = smem.stages[buffer];
            struct scan_chunk chunk = chunk_of(range, i);
            cp_async_wait<0>();
            __syncthreads();
            fill_tile_async<THREADS>(smem.q, key_columns(op, op.q, task.head), chunk.first_row, chunk.rows);
            cp_async_commit();
            buffer ^= 1;
            if (i > 0)
                prefetch(i - 1);
            cp_async_commit();

            operand_fragment g[KEY_SIZE / FRAGMENT], dout[CHUNK_FRAGMENTS] = {};
            if (task.has_columns) {
                state.save_for_chunk(params, task, params.dstates, range.first_chunk + i, g);
                step_gradient_back<RULE>(stage, task.fragment, factors, g, state, dout);
            }
            cp_async_wait<1>();
            __syncthreads();
            if (task.has_columns)
                state.add_matmul(dout, smem.q);
            store_values(stage.values, value_columns(op, params.d.v, task.head, task.first_column), chunk);
        }
        if (task.has_columns && range.branch >= 0)
            state.store_branch_state(params, task, range.branch);
    });
}

/* The only task is the first tree. */
template <int KEY_SIZE>
static __global__ void LAUNCH_BOUNDS(THREADS) scan_cut_gradients_kernel(scan_backward_params params)
{
    const struct scan &op = params.op;
    const scan_task task = task_of(op);
    ROLLED
    for (int i = 0; task.has_columns && i < op.recurrence.tree_starts[1]; i++) {
        int cut = op.recurrence.ranges[i].incoming_cut;
        if (cut < 0)
            continue;
        warp_state<KEY_SIZE> sum = {};
        sum.add_branch_state(params, task, op.recurrence.ranges[i].branch);
        sum.add_carried(op, task, op.states.carried_gradients, cut);
        sum.for_each_pair(op, task, scan_at_cut(op.states.carried_gradients, cut), [](const float *values, float2 *to) {
            *to = {values[0], values[1]};
        });
    }
}

static size_t block_count(const struct scan &op, const scan_phase &phase)
{
    return phase.tasks * (size_t)op.shape.heads.queries * (size_t)CEIL_DIV(op.shape.value_size, COLUMNS);
}

template <int KEY_SIZE> static void launch_states(struct device *device, const scan_backward_params &params, bool inner)
{
    const struct scan &op = params.op;
    scan_phase phase = phase_of(op, inner);
    size_t elements = padded_state_elements(op.shape), heads = (size_t)op.shape.heads.queries;
    size_t bytes = phase.rows * (key_row_bytes(op) + value_row_bytes(op)) +
                   phase.chunks * (heads * sizeof(chunk_gates) + elements * sizeof(bf16)) +
                   phase.states * elements * sizeof(float);
    launch(device, scan_states_kernel<KEY_SIZE>, {block_count(op, phase), THREADS, 2 * sizeof(states_stage<KEY_SIZE>)},
           bytes, params, inner);
}

template <int KEY_SIZE, scan_rule RULE>
static void launch_gradients(struct device *device, const scan_backward_params &params, bool inner)
{
    const struct scan &op = params.op;
    scan_phase phase = phase_of(op, inner);
    size_t elements = padded_state_elements(op.shape), heads = (size_t)op.shape.heads.queries;
    size_t children = inner ? (size_t)(op.recurrence.branch_count - op.recurrence.cuts.incoming) : 0;
    size_t bytes = 2 * phase.rows * (key_row_bytes(op) + value_row_bytes(op)) +
                   phase.chunks * (heads * intra_chunk_bytes(op) + elements * sizeof(bf16)) +
                   (phase.branches + children + phase.outgoing_cuts) * elements * sizeof(float);
    launch(device, scan_state_gradients_kernel<KEY_SIZE, RULE>,
           {block_count(op, phase), THREADS, sizeof(gradients_shared<KEY_SIZE>)}, bytes, params, inner);
}

static void launch_cut_gradients(struct device *device, const scan_backward_params &params)
{
    const struct scan &op = params.op;
    size_t floats =
        (size_t)op.recurrence.cuts.incoming * (padded_state_elements(op.shape) + 2 * scan_state_floats(op.shape));
    auto kernel = padded_key_size(op.shape) == SMALL_KEY_SIZE ? scan_cut_gradients_kernel<SMALL_KEY_SIZE>
                                                              : scan_cut_gradients_kernel<GPU_MAX_STATE_SIZE>;
    launch(device, kernel, {block_count(op, {1}), THREADS}, floats * sizeof(float), params);
}

void scan_carry_states(struct device *device, const scan_backward_params &params)
{
    auto launch_phase = padded_key_size(params.op.shape) == SMALL_KEY_SIZE ? launch_states<SMALL_KEY_SIZE>
                                                                           : launch_states<GPU_MAX_STATE_SIZE>;
    launch_phase(device, params, true);
    launch_phase(device, params, false);
}

void scan_carry_gradients(struct device *device, const scan_backward_params &params)
{
    auto launch_phase = SCAN_INSTANCE(launch_gradients, params.op);
    launch_phase(device, params, false);
    launch_phase(device, params, true);
    if (params.op.recurrence.cuts.incoming > 0)
        launch_cut_gradients(device, params);
}
