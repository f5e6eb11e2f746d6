/* What follows cuBLAS's product: LoRA's expand, the bias and the activation, in one pass over the result.
 *
 * Tiles are cut at the edges of spans, so that a step of decoding takes as long with many adapters as with one. */
#include "kernels/cuda/linear/panel.cuh"

namespace
{

constexpr int TILES = 2, HEIGHT = 16 * TILES, WARPS = 4;

INLINE void add_stored_floats(panel_sums<TILES> &sums, const projection &op, expert_tile tile, int panel)
{
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const lane_chunks own = find_chunks(op, tile, panel, side);
        float stored[2 * TILES][CHUNK];
        UNROLLED
        for (int r = 0; r < 2 * TILES; r++)
            load_chunk(stored[r], (const float *)op.out.data + own.offset + r * own.stride,
                       r < own.rows ? own.left : 0);
        UNROLLED
        for (int r = 0; r < 2 * TILES; r++) {
            UNROLLED
            for (int i = 0; i < CHUNK; i++)
                sums[r / 2][i][r % 2 * 2 + side] += stored[r][i];
        }
    }
}

/* Each warp takes a panel. Unless it is for `every_row`, it leaves alone those that have no adapter. */
__global__ void __launch_bounds__(WARPS *WARP, 3) lora_expand(const projection op, int panels, bool every_row)
{
    const int across = CEIL_DIV(panels, WARPS), panel = blockIdx.x % across * WARPS + threadIdx.x / WARP;
    const span_tile tile = find_span_tile(op, blockIdx.x / across, HEIGHT);
    if (panel >= panels || tile.first >= tile.end || (!tile.span && !every_row))
        return;
    panel_sums<TILES> sums = {};
    if (tile.span)
        add_span(sums, op, tile, panel, lora_span(*tile.span), tile.first, tile.end);
    if (op.out.dtype == DTYPE_F32)
        add_stored_floats(sums, op, tile, panel);
    else
        add_stored(sums, op, tile, panel);
    store_panel(sums, op, tile, panel);
}

} // namespace

void launch_expand(struct device *device, const projection &op)
{
    bool every_row = op.activation.hidden.data != NULL;
    for (int part = 0; part < op.part_count; part++)
        every_row = every_row || op.parts[part].bias;
    if (!every_row && op.spans.count == 0)
        return;
    int panels = panel_count(op);
    size_t bytes = (1 + op.stores_out) * tensor_bytes(op.out) + tensor_bytes(op.activation.hidden) +
                   tensor_bytes(op.intermediate) + factor_bytes(op, !op.backward);
    launch(device, lora_expand, {span_tile_count(op, HEIGHT) * CEIL_DIV(panels, WARPS), WARPS * WARP}, bytes, op,
           panels, every_row);
}
