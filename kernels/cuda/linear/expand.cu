/* The epilogue of cuBLAS's GEMM: the LoRA expand, the bias and the activation, in one pass over the result.
 *
 * A block takes BLOCK_M rows of WARPS panels, and each warp takes one of those panels. Tiles are cut at the boundaries
 * of spans, so that a decode step takes as long with many adapters as with one. */
#include "kernels/cuda/linear/warp_tile.cuh"

namespace
{

constexpr int M_TILES = 2, BLOCK_M = 16 * M_TILES, WARPS = 4;

INLINE void add_fp32_output(panel_acc<M_TILES> &acc, const projection &op, expert_tile tile, int panel)
{
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const lane_vectors vectors = find_lane_vectors(op, tile, panel, side);
        float stored[2 * M_TILES][VEC];
        UNROLLED
        for (int r = 0; r < 2 * M_TILES; r++)
            load_vector(stored[r], (const float *)op.out.data + vectors.offset + r * vectors.stride,
                        r < vectors.rows ? vectors.remaining : 0);
        UNROLLED
        for (int r = 0; r < 2 * M_TILES; r++) {
            UNROLLED
            for (int i = 0; i < VEC; i++)
                acc[r / 2][i][r % 2 * 2 + side] += stored[r][i];
        }
    }
}

/* Rows without an adapter are skipped, unless `every_row` is set because there is a bias or an activation. */
__global__ void __launch_bounds__(WARPS *WARP, 3) lora_expand_kernel(const projection op, int panels, bool every_row)
{
    const int column_blocks = CEIL_DIV(panels, WARPS), panel = blockIdx.x % column_blocks * WARPS + threadIdx.x / WARP;
    const span_tile tile = find_span_tile(op, blockIdx.x / column_blocks, BLOCK_M);
    if (panel >= panels || tile.first >= tile.end || (!tile.span && !every_row))
        return;
    panel_acc<M_TILES> acc = {};
    if (tile.span)
        expand_span(acc, op, tile, panel, lora_span(*tile.span), tile.first, tile.end);
    if (op.out.dtype == DTYPE_F32)
        add_fp32_output(acc, op, tile, panel);
    else
        add_output(acc, op, tile, panel);
    store_panel(acc, op, tile, panel);
}

} // namespace

void launch_lora_expand(struct device *device, const projection &op)
{
    bool every_row = op.activation.hidden.data != NULL;
    for (int part = 0; part < op.part_count; part++)
        every_row = every_row || op.parts[part].bias;
    if (!every_row && op.spans.count == 0)
        return;
    int panels = panel_count(op);
    size_t bytes = (1 + op.stores_out) * tensor_bytes(op.out) + tensor_bytes(op.activation.hidden) +
                   tensor_bytes(op.intermediate) + factor_bytes(op, !op.backward);
    launch(device, lora_expand_kernel, {span_tile_count(op, BLOCK_M) * CEIL_DIV(panels, WARPS), WARPS * WARP}, bytes,
           op, panels, every_row);
}
