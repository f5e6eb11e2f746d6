/* The grouped GEMM for quantized weights, dense or of experts: see gemm_tile.cuh.
 *
 * The cp.async pipeline carries the codes and scales as they are. At each step, each of a block's four warps widens a
 * quarter of each panel's weights, one code tile, into a bf16 buffer in shared memory. The warps then multiply as they
 * do for plain weights, so the results have the same bits as those of the widened matrix. A code tile belongs to one
 * part, so the parts may differ in format, and some may be plain. */
#include "kernels/cuda/linear/gemm_tile.cuh"
#include "kernels/cuda/linear/widen.cuh"

namespace
{

constexpr int WARPS = 4;

/* Room for a code tile of any format, and for the scales of two groups. */
struct staged_tile {
    uint4 chunks[2 * CODE_TILE];
    unsigned scales[2 * CODE_TILE];
};

/* With short tiles, one warp multiplies, and the other three only help it to widen. */
template <int M_TILES, int PANELS, int STAGES_> struct quantized_config : gemm_shape<M_TILES, PANELS, WARPS, true> {
    static constexpr int STAGES = STAGES_;

    struct stage {
        bf16 in[16 * M_TILES * PANELS][BLOCK_K];
        staged_tile tiles[PANELS][WARPS];
    } stages[STAGES];
    bf16 weights[PANELS][PANEL][BLOCK_K];
};

typedef quantized_config<4, 2, 2> tall_quantized; /* two blocks fit in an A100's multiprocessor */
typedef quantized_config<1, 1, 4> short_quantized;

/* A warp's code tile, which may lie outside the matrix. */
struct tile_place {
    int part, output, input;
};

/* Warp w takes the rows of strip w / 2 of the buffer, and half w % 2 of its columns. `columns` is that strip of the
 * panel, which only the forward pass needs. */
template <bool BACKWARD> INLINE tile_place find_tile(k_position at, int panel, strip columns)
{
    const int warp = threadIdx.x / WARP;
    if (BACKWARD)
        return {at.part, at.k + warp / 2 * STRIP, panel * PANEL + warp % 2 * CODE_TILE};
    return {columns.part, columns.first, at.k + warp % 2 * CODE_TILE};
}

INLINE bool exists(const projection &op, tile_place place)
{
    return place.output < op.parts[place.part].outputs && place.input < op.inputs;
}

/* Starts to copy a warp's code tile and its scales, if it has any. */
INLINE void copy_tile(staged_tile &to, const projection &op, int expert, tile_place place)
{
    const projection_part &part = op.parts[place.part];
    const struct quantization &quantization = part.layout.quantization;
    if (quantization.format == FORMAT_PLAIN || !exists(op, place))
        return;
    const int lane = threadIdx.x % WARP;
    const char *matrix = (const char *)(part.weight + expert * part.expert_stride);
    const uint4 *chunks = (const uint4 *)(matrix + code_word_offset(&part.layout, place.output, place.input));
    cp_async(&to.chunks[lane], chunks + lane, CHUNK_BYTES);
    if (code_bits(quantization.format) == 8)
        cp_async(&to.chunks[CODE_TILE + lane], chunks + CODE_TILE + lane, CHUNK_BYTES);

    const int groups = tile_split(quantization, place.input, op.inputs) < CODE_TILE ? 2 : 1;
    const char *scales = matrix + scale_offset(&part.layout, place.output, tile_group(quantization, place.input));
    if (lane * CHUNK_BYTES < groups * CODE_TILE * (int)scale_size(quantization.scale_type))
        cp_async((uint4 *)to.scales + lane, scales + lane * CHUNK_BYTES, CHUNK_BYTES);
}

/* Fills the warp's quarter of a panel's buffer. Plain weights come straight from global memory. */
template <bool BACKWARD>
INLINE void widen_quarter(bf16 (&to)[PANEL][BLOCK_K], const staged_tile &staged, const projection &op, int expert,
                          tile_place place)
{
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    auto store = [&](int output, int vector, uint4 bits) {
        const int row = warp / 2 * STRIP + output;
        *(uint4 *)&to[row][swizzle_weight<BACKWARD, true>(row, warp % 2 * TILE_VECTORS + vector)] = bits;
    };
    const projection_part &part = op.parts[place.part];
    const struct quantization &quantization = part.layout.quantization;
    if (quantization.format != FORMAT_PLAIN && exists(op, place)) {
        uint4 vectors[TILE_VECTORS];
        widen_tile(vectors, quantization, staged.chunks, staged.scales,
                   tile_split(quantization, place.input, op.inputs));
        UNROLLED
        for (int v = 0; v < TILE_VECTORS; v++)
            store(lane, v, vectors[v]);
        return;
    }
    const int vector = lane % TILE_VECTORS;
    ROLLED
    for (int output = lane / TILE_VECTORS; output < STRIP; output += WARP / TILE_VECTORS) {
        const tile_place own = {place.part, place.output + output, place.input + vector * VEC};
        uint4 bits = {};
        if (exists(op, own))
            bits = *(const uint4 *)(part.weight + expert * part.expert_stride + own.output * packed_stride(op.inputs) +
                                    own.input);
        store(output, vector, bits);
    }
}

template <class Config, bool BACKWARD>
__global__ void LAUNCH_BOUNDS(WARPS *WARP) quantized_gemm_kernel(const projection op, gemm_size size)
{
    /* Each warp of a block has another tensor core. A hash of the block decides which one takes the first warp tile, so
     * that blocks with only one do not all use the same. */
    const int warp = (int)(threadIdx.x / WARP ^ blockIdx.x * 0x9e3779b1 >> 30);
    const gemm_work work = find_work<Config>(op, size, warp);
    if (work.tile.first >= work.tile.end)
        return;
    input_rows<Config> rows;
    find_input_rows<Config>(rows, op, work.tile);
    strip columns[Config::WARPS_PER_SIDE];
    UNROLLED
    for (int p = 0; p < Config::WARPS_PER_SIDE; p++)
        columns[p] = find_strip(op, work.first_panel + p, threadIdx.x / WARP / 2);

    Config &memory = shared<Config>();
    k_position copied = {}, widened = {};
    panel_acc<Config::M_TILES> acc = {};
    ROLLED
    for (int step = 1 - Config::STAGES, stage_index = 0; step < size.steps; step++) {
        MAIN_LOOP
        if (step + Config::STAGES - 1 < size.steps) {
            copy_in<Config, BACKWARD>(memory.stages[stage_index].in, rows, op, copied);
            UNROLLED
            for (int p = 0; p < Config::WARPS_PER_SIDE; p++)
                copy_tile(memory.stages[stage_index].tiles[p][threadIdx.x / WARP], op, work.tile.expert,
                          find_tile<BACKWARD>(copied, work.first_panel + p, columns[p]));
            copied = next_position<BACKWARD>(op, copied);
        }
        cp_async_commit();
        stage_index = stage_index + 1 == Config::STAGES ? 0 : stage_index + 1; /* the oldest: read now, refilled next */
        if (step < 0)
            continue;
        cp_async_wait<Config::STAGES - 1>();
        __syncwarp();
        UNROLLED
        for (int p = 0; p < Config::WARPS_PER_SIDE; p++)
            widen_quarter<BACKWARD>(memory.weights[p], memory.stages[stage_index].tiles[p][threadIdx.x / WARP], op,
                                    work.tile.expert, find_tile<BACKWARD>(widened, work.first_panel + p, columns[p]));
        widened = next_position<BACKWARD>(op, widened);
        __syncthreads();
        if (work.has_warp_tile)
            multiply_stage<Config, BACKWARD>(acc, memory.stages[stage_index].in, memory.weights, warp);
        __syncthreads();
    }
    finish_warp_tile<BACKWARD>(acc, op, work);
}

template <class Config>
void launch_with_config(struct device *device, const projection &op, const struct routing *routing)
{
    launch_gemm<Config>(
        device, op.backward ? quantized_gemm_kernel<Config, true> : quantized_gemm_kernel<Config, false>, op, routing);
}

} // namespace

void launch_quantized_gemm(struct device *device, const projection &op, const struct routing *routing)
{
    if (has_tall_tiles(op, routing))
        launch_with_config<tall_quantized>(device, op, routing);
    else
        launch_with_config<short_quantized>(device, op, routing);
}

void launch_widen(struct device *device, const struct matrix &matrix, bf16 *to)
{
    const strip_layout layout = strip_layout_of(&matrix);
    const char *from = (const char *)matrix.data;
    const int outputs = matrix.outputs, inputs = matrix.inputs;
    const size_t tiles_per_strip = CEIL_DIV(inputs, CODE_TILE), stride = packed_stride(inputs);
    const size_t bytes = cuda_packed_size(&matrix) + outputs * stride * sizeof(bf16);
    for_each<WARP>(device, CEIL_DIV(outputs, STRIP) * tiles_per_strip, bytes, [=] __device__(size_t tile, int lane) {
        const int output = (int)(tile / tiles_per_strip) * STRIP, input = (int)(tile % tiles_per_strip) * CODE_TILE;
        uint4 vectors[TILE_VECTORS];
        widen_tile(vectors, layout.quantization, (const uint4 *)(from + code_word_offset(&layout, output, input)),
                   (const unsigned *)(from + scale_offset(&layout, output, tile_group(layout.quantization, input))),
                   tile_split(layout.quantization, input, inputs));
        UNROLLED
        for (int v = 0; v < TILE_VECTORS; v++)
            if (output + lane < outputs && input + v * VEC < inputs)
                *(uint4 *)(to + (output + lane) * stride + input + v * VEC) = vectors[v];
    });
}
