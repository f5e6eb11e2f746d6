/* A warp's share of a product: TILES times 16 rows of a panel, which is two strips of 32 columns.
 *
 * The columns of an mma need not be neighbours, nor need its depths, as long as both operands agree. Here column c of a
 * panel's mma number i is item i of the panel's chunk chunk_of(c). A lane then has whole chunks, both of a row-major
 * right operand and of the result, and moves them between global memory and its registers 16 bytes at a time.
 *
 * With g = lane / 4 and t = lane % 4, sums[m][i][2 * h + side] is row 16 m + 8 h + g, column 8 t + i of that side's
 * strip. */
#pragma once

#include "kernels/cuda/linear/projection.cuh"

constexpr int STRIP = 32, PANEL = 2 * STRIP;
constexpr int RANK_STEP = 32;

template <int TILES> using panel_sums = float[TILES][CHUNK][4];

INLINE int chunk_of(int column)
{
    return column % 2 * (STRIP / CHUNK) + column / 2;
}

/* Columns from `first` of one part, which has `left` from there on. Going backward, all of `out` counts as part 0. */
struct strip {
    int part, first, left;
};

static inline int panel_count(const projection &op)
{
    if (op.backward)
        return CEIL_DIV(op.inputs, PANEL);
    if (op.activation.hidden.data)
        return CEIL_DIV(op.parts[0].outputs, STRIP);
    int count = 0;
    for (int part = 0; part < op.part_count; part++)
        count += CEIL_DIV(op.parts[part].outputs, PANEL);
    return count;
}

INLINE strip find_output_strip(const projection &op, int panel, int side)
{
    int part = 0;
    for (; part + 1 < op.part_count && panel * PANEL >= op.parts[part].outputs; part++)
        panel -= CEIL_DIV(op.parts[part].outputs, PANEL);
    int first = panel * PANEL + side * STRIP;
    return {part, first, op.parts[part].outputs - first};
}

/* With an activation a panel has the same columns of gate and of up, so that the lane that has one has the other. */
INLINE strip find_strip(const projection &op, int panel, int side)
{
    if (op.backward)
        return {0, panel * PANEL + side * STRIP, op.inputs - panel * PANEL - side * STRIP};
    if (op.activation.hidden.data)
        return {side, panel * STRIP, op.parts[0].outputs - panel * STRIP};
    return find_output_strip(op, panel, side);
}

INLINE unsigned word_of(const uint4 &bits, int index)
{
    return index == 0 ? bits.x : index == 1 ? bits.y : index == 2 ? bits.z : bits.w;
}

INLINE float item_of(const uint4 &bits, int index)
{
    return index % 2 ? high_half(word_of(bits, index / 2)) : low_half(word_of(bits, index / 2));
}

/* The low halves of two words, or their high halves, as one word. */
INLINE unsigned halves(unsigned first, unsigned second, int half)
{
    return __byte_perm(first, second, half ? 0x7632 : 0x5410);
}

/* The right operand of mma number i, from the lane's chunks of four rows of a row-major matrix. */
INLINE uint2 right_fragment(const uint4 *rows, int i)
{
    return {halves(word_of(rows[0], i / 2), word_of(rows[1], i / 2), i % 2),
            halves(word_of(rows[2], i / 2), word_of(rows[3], i / 2), i % 2)};
}

/* A chunk from each of COUNT rows, of which `rows` exist. One test serves them all, so the loads go out together. */
template <int COUNT> INLINE void load_rows(uint4 (&bits)[COUNT], const bf16 *from, size_t stride, int rows, int left)
{
    if (left <= 0 || (left >= CHUNK && is_aligned(from) && stride % CHUNK == 0)) {
        UNROLLED
        for (int i = 0; i < COUNT; i++, from += stride) {
            bits[i] = uint4{};
            if (i < rows && left > 0)
                bits[i] = *(const uint4 *)from;
        }
        return;
    }
    UNROLLED
    for (int i = 0; i < COUNT; i++, from += stride)
        bits[i] = load_bits(from, i < rows ? MIN(left, CHUNK) : 0);
}

template <int COUNT> INLINE void store_rows(bf16 *to, size_t stride, int rows, int left, const uint4 (&bits)[COUNT])
{
    if (left >= CHUNK && is_aligned(to) && stride % CHUNK == 0) {
        UNROLLED
        for (int i = 0; i < COUNT; i++)
            if (i < rows)
                *(uint4 *)(to + i * stride) = bits[i];
    } else if (left > 0) {
        UNROLLED
        for (int i = 0; i < COUNT; i++)
            if (i < rows)
                store_bits(to + i * stride, left, bits[i]);
    }
}

/* Adds RANK_STEP terms to the rows of one tile that are `covered`. The others keep their sums even if the factor holds
 * infinities, which multiplying by zero would not ensure. */
INLINE void add_ranks(float (&sums)[CHUNK][4], const uint4 *intermediate, const uint4 (&factor)[CHUNK],
                      const bool *covered)
{
    const unsigned first[] = {intermediate[0].x, intermediate[1].x, intermediate[0].y, intermediate[1].y};
    const unsigned second[] = {intermediate[0].z, intermediate[1].z, intermediate[0].w, intermediate[1].w};
    UNROLLED
    for (int i = 0; i < CHUNK; i++) {
        float added[] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
        mma(added, first, factor[i].x, factor[i].y);
        mma(added, second, factor[i].z, factor[i].w);
        UNROLLED
        for (int j = 0; j < 4; j++)
            sums[i][j] = covered[j / 2] ? added[j] : sums[i][j];
    }
}

/* For each of a tile's places, its row of `intermediate`, or -1 if it is left alone. Lane i has places i, i + WARP and
 * so on. */
template <int TILES> using lane_rows = int[CEIL_DIV(16 * TILES, WARP)];

/* RANK_STEP terms. `intermediate` is the lane's chunk of row 0, or NULL for zeros. */
template <int TILES>
INLINE void add_step(panel_sums<TILES> &sums, const lane_rows<TILES> &rows, const bf16 *intermediate, size_t stride,
                     const uint4 (&factor_rows)[CHUNK])
{
    uint4 factor[CHUNK];
    UNROLLED
    for (int i = 0; i < CHUNK; i++) {
        const uint2 early = right_fragment(factor_rows, i), late = right_fragment(factor_rows + 4, i);
        factor[i] = {early.x, early.y, late.x, late.y};
    }
    UNROLLED
    for (int m = 0; m < TILES; m++) {
        uint4 bits[2] = {};
        bool covered[2];
        UNROLLED
        for (int h = 0; h < 2; h++) {
            const int row = __shfl_sync(ALL_LANES, rows[m / 2], m % 2 * 16 + 8 * h + threadIdx.x % WARP / 4);
            covered[h] = row >= 0;
            if (intermediate && covered[h])
                bits[h] = *(const uint4 *)(intermediate + row * stride);
        }
        if (__any_sync(ALL_LANES, covered[0] || covered[1]))
            add_ranks(sums[m], bits, factor, covered);
    }
}

/* LoRA's expand, for places [first, end) of the tile, which belong to one span. */
template <int TILES>
INLINE void add_span(panel_sums<TILES> &sums, const projection &op, expert_tile tile, int panel, const lora_span &span,
                     int first, int end)
{
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    lane_rows<TILES> rows;
    UNROLLED
    for (int i = 0; i * WARP < 16 * TILES; i++) {
        const int permuted_row = tile.first + i * WARP + threadIdx.x % WARP;
        rows[i] = permuted_row >= first && permuted_row < end ? input_row(op, permuted_row) : -1;
    }
    const int last_part = op.backward ? op.part_count - 1 : find_strip(op, panel, 1).part;
    for (int part = find_strip(op, panel, 0).part; part <= last_part; part++) {
        const struct factor factor = find_factor(op, span, part, !op.backward, tile.expert);
        if (!factor.values)
            continue;
        const strip own = find_strip(op, panel, g % 2);
        const int left = op.backward || own.part == part ? own.left - g / 2 * CHUNK : 0;
        const bf16 *from = (const bf16 *)factor.values + own.first + g / 2 * CHUNK;
        ROLLED
        for (int step = 0; step < span.rank; step += RANK_STEP) {
            MAIN_LOOP
            const int rank = step + t * CHUNK;
            uint4 right[CHUNK];
            load_rows(right, from + rank * factor.stride, factor.stride, span.rank - rank, left);
            const bf16 *intermediate =
                rank < span.rank ? bf16_row(op.intermediate, 0) + part * op.spans.rank + rank : NULL;
            add_step<TILES>(sums, rows, intermediate, op.intermediate.stride, right);
        }
    }
}

/* A lane's chunks of one strip of `out`: one in every eighth row. */
struct lane_chunks {
    int first_row, rows;
    int part, first, left; /* as in a strip */
    size_t offset, stride; /* in `out` */
};

INLINE lane_chunks find_chunks(const projection &op, expert_tile tile, int panel, int side)
{
    const int row = tile.first + threadIdx.x % WARP / 4, skipped = threadIdx.x % 4 * CHUNK;
    const strip own = find_strip(op, panel, side);
    const int first = own.first + skipped;
    return {row,
            CEIL_DIV(tile.end - row, 8),
            own.part,
            first,
            own.left - skipped,
            row * op.out.stride + op.parts[own.part].column + first,
            8 * op.out.stride};
}

/* Adds what is in `out`, which must be bf16. */
template <int TILES> INLINE void add_stored(panel_sums<TILES> &sums, const projection &op, expert_tile tile, int panel)
{
    MAIN_LOOP
    uint4 bits[2][2 * TILES];
    UNROLLED
    for (int side = 0; side < 2; side++) {
        lane_chunks own = find_chunks(op, tile, panel, side);
        load_rows(bits[side], (const bf16 *)op.out.data + own.offset, own.stride, own.rows, own.left);
    }
    UNROLLED
    for (int r = 0; r < 2 * TILES; r++) {
        UNROLLED
        for (int i = 0; i < CHUNK; i++) {
            sums[r / 2][i][r % 2 * 2] += item_of(bits[0][r], i);
            sums[r / 2][i][r % 2 * 2 + 1] += item_of(bits[1][r], i);
        }
    }
}

INLINE uint4 pack_chunk(const float (&x)[CHUNK])
{
    return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

INLINE float swiglu_of(float gate, float up)
{
    return gate * sigmoid(gate) * up;
}

INLINE float swiglu_scale(const struct swiglu &op, size_t row)
{
    float given = op.scales.data ? *tensor_floats(op.scales, row) : 1;
    return op.sigmoid ? sigmoid(given) : given;
}

/* `gate` is used up. */
template <int COUNT>
INLINE void store_swiglu(const struct swiglu &op, const lane_chunks &own, uint4 (&gate)[COUNT],
                         const uint4 (&up)[COUNT])
{
    float scales[COUNT];
    UNROLLED
    for (int r = 0; r < COUNT; r++)
        scales[r] = r < own.rows ? swiglu_scale(op, own.first_row + 8 * r) : 0;
    UNROLLED
    for (int r = 0; r < COUNT; r++) {
        float hidden[CHUNK];
        UNROLLED
        for (int i = 0; i < CHUNK; i++)
            hidden[i] = swiglu_of(item_of(gate[r], i), item_of(up[r], i)) * scales[r];
        gate[r] = pack_chunk(hidden);
    }
    store_rows(bf16_row(op.hidden, own.first_row) + own.first, 8 * op.hidden.stride, own.rows, own.left, gate);
}

/* Adds the bias, and stores `out` and the activation. */
template <int TILES> INLINE void store_panel(panel_sums<TILES> &sums, const projection &op, expert_tile tile, int panel)
{
    uint4 bits[2][2 * TILES];
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const lane_chunks own = find_chunks(op, tile, panel, side);
        float bias[CHUNK] = {};
        if (op.parts[own.part].bias)
            load_chunk(bias, op.parts[own.part].bias + own.first, own.left);
        UNROLLED
        for (int r = 0; r < 2 * TILES; r++) {
            float x[CHUNK];
            UNROLLED
            for (int i = 0; i < CHUNK; i++)
                x[i] = sums[r / 2][i][r % 2 * 2 + side] + bias[i];
            bits[side][r] = pack_chunk(x);
            if (op.out.dtype == DTYPE_F32 && r < own.rows)
                store_chunk((float *)op.out.data + own.offset + r * own.stride, own.left, x);
        }
        if (op.out.dtype != DTYPE_F32 && op.stores_out)
            store_rows((bf16 *)op.out.data + own.offset, own.stride, own.rows, own.left, bits[side]);
    }
    if (op.activation.hidden.data)
        store_swiglu(op.activation, find_chunks(op, tile, panel, 0), bits[0], bits[1]);
}
