/* The grouped GEMM for experts' plain weights: see gemm_tile.cuh. It also serves a dense weight for which cuBLAS has no
 * batch-invariant algorithm. */
#include "kernels/cuda/linear/gemm_tile.cuh"

namespace
{

/* The tile sizes, and the shared memory. */
template <int M_TILES, int PANELS, int STAGES_>
struct gemm_config : gemm_shape<M_TILES, PANELS, PANELS * PANELS, false> {
    static constexpr int STAGES = STAGES_, COPIED_STRIPS = 2 / PANELS; /* per warp */

    struct stage {
        bf16 in[16 * M_TILES * PANELS][BLOCK_K], weights[PANELS][PANEL][BLOCK_K];
    } stages[STAGES];
};

typedef gemm_config<4, 2, 3> tall_tiles;
typedef gemm_config<1, 1, 4> short_tiles;

/* What a lane copies into the stages, and how far along K it has got. */
template <class Config> struct loader {
    k_position at;
    input_rows<Config> rows;
    const bf16 *weights[Config::COPIED_STRIPS]; /* forward only: where each strip's weights start */
    int columns[Config::COPIED_STRIPS];         /* forward only: columns remaining from that start */
};

template <class Config> INLINE loader<Config> make_loader(const projection &op, expert_tile tile, int first_panel)
{
    const int warp = threadIdx.x / WARP;
    loader<Config> state = {};
    find_input_rows<Config>(state.rows, op, tile);
    UNROLLED
    for (int s = 0; s < Config::COPIED_STRIPS; s++) {
        const int index = warp * Config::COPIED_STRIPS + s;
        const strip columns = find_strip(op, first_panel + index / 2, index % 2);
        const projection_part &part = op.parts[columns.part];
        state.weights[s] = part.weight + tile.expert * part.expert_stride + columns.first * packed_stride(op.inputs);
        state.columns[s] = columns.remaining;
    }
    return state;
}

/* Starts to copy STRIP rows of weights into one half of a panel's buffer. The packed matrix has `rows` and `columns`
 * from `origin` on. */
template <bool BACKWARD>
INLINE void copy_weights(bf16 (&to)[PANEL][BLOCK_K], int side, const projection &op, const bf16 *origin, int rows,
                         int columns)
{
    const int vector = threadIdx.x % LANES_PER_ROW, first = threadIdx.x % WARP / LANES_PER_ROW;
    const unsigned stride = (unsigned)packed_stride(op.inputs);
    const int last = vector * VEC < columns ? rows - 1 : -1;
    const bf16 *from = last >= 0 ? origin + vector * VEC : op.parts[0].weight;
    UNROLLED
    for (int i = 0; i < STRIP; i += ROWS_PER_COPY) {
        const bool exists = first + i <= last;
        const int row = side * STRIP + first + i;
        cp_async(&to[row][swizzle_weight<BACKWARD, false>(row, vector)], from + (exists ? (first + i) * stride : 0),
                 exists ? 16 : 0);
    }
}

/* Starts to fill a stage and advances the loader, unless all of K has been loaded. */
template <class Config, bool BACKWARD>
INLINE void copy_stage(typename Config::stage &to, loader<Config> &state, const projection &op, int expert,
                       int first_panel)
{
    if (state.at.part == (BACKWARD ? op.part_count : 1))
        return;
    const projection_part &part = op.parts[BACKWARD ? state.at.part : 0];
    const int remaining = remaining_k<BACKWARD>(op, state.at);
    copy_in<Config, BACKWARD>(to.in, state.rows, op, state.at);
    UNROLLED
    for (int s = 0; s < Config::COPIED_STRIPS; s++) {
        const int index = threadIdx.x / WARP * Config::COPIED_STRIPS + s, side = index % 2;
        const int column = (first_panel + index / 2) * PANEL;
        if (BACKWARD)
            copy_weights<true>(to.weights[index / 2], side, op,
                               part.weight + expert * part.expert_stride +
                                   (state.at.k + side * STRIP) * packed_stride(op.inputs) + column,
                               remaining - side * STRIP, op.inputs - column);
        else
            copy_weights<false>(to.weights[index / 2], side, op, state.weights[s] + state.at.k, state.columns[s],
                                remaining);
    }
    state.at = next_position<BACKWARD>(op, state.at);
}

template <class Config, bool BACKWARD>
__global__ void LAUNCH_BOUNDS(Config::WARPS *WARP) grouped_gemm_kernel(const projection op, gemm_size size)
{
    const int warp = threadIdx.x / WARP;
    const gemm_work work = find_work<Config>(op, size, warp);
    if (work.tile.first >= work.tile.end)
        return;
    typename Config::stage *stages = shared<Config>().stages;
    loader<Config> state = make_loader<Config>(op, work.tile, work.first_panel);
    panel_acc<Config::M_TILES> acc = {};
    ROLLED
    for (int step = 1 - Config::STAGES, stage_index = 0; step < size.steps; step++) {
        MAIN_LOOP
        cp_async_wait<Config::STAGES - 2>();
        __syncthreads();
        copy_stage<Config, BACKWARD>(stages[stage_index], state, op, work.tile.expert, work.first_panel);
        cp_async_commit();
        stage_index = stage_index + 1 == Config::STAGES ? 0 : stage_index + 1; /* the oldest: read now, refilled next */
        if (step >= 0 && work.has_warp_tile)
            multiply_stage<Config, BACKWARD>(acc, stages[stage_index].in, stages[stage_index].weights, warp);
    }
    finish_warp_tile<BACKWARD>(acc, op, work);
}

template <class Config>
void launch_with_config(struct device *device, const projection &op, const struct routing *routing)
{
    launch_gemm<Config>(device, op.backward ? grouped_gemm_kernel<Config, true> : grouped_gemm_kernel<Config, false>,
                        op, routing);
}

} // namespace

void launch_grouped_gemm(struct device *device, const projection &op, const struct routing *routing)
{
    if (quantized_parts(op) > 0)
        launch_quantized_gemm(device, op, routing);
    else if (has_tall_tiles(op, routing))
        launch_with_config<tall_tiles>(device, op, routing);
    else
        launch_with_config<short_tiles>(device, op, routing);
}
