/* The warp tile of the linear kernels, with the epilogue that they share: the LoRA expand, the bias and the activation.
 *
 * A warp tile is 16 * M_TILES rows of a panel. A panel is 64 columns, made of two strips of 32 (side 0 and side 1),
 * which need not be adjacent in the output.
 *
 * The columns of one mma need not be adjacent, nor need its K indices, as long as both operands agree. Here column c of
 * a panel's mma number i is element i of the panel's vector number vector_of_column(c). A lane then holds whole
 * vectors, both of a row-major B operand and of the result, and moves them between global memory and its registers 16
 * bytes at a time, without shared memory.
 *
 * With g = lane / 4 and t = lane % 4, acc[m][i][2 * h + side] is row 16 m + 8 h + g, column 8 t + i of that side's
 * strip. */
#pragma once

#include "kernels/cuda/linear/activation.cuh"
#include "kernels/cuda/linear/projection.cuh"

constexpr int STRIP = 32, PANEL = 2 * STRIP;
/* How much of the LoRA rank a warp takes at a time. */
constexpr int RANK_STEP = 32;

template <int M_TILES> using panel_acc = float[M_TILES][VEC][4];

INLINE int vector_of_column(int column)
{
    return column % 2 * (STRIP / VEC) + column / 2;
}

/* A strip starts at column `first` of one part, which has `remaining` columns from there on. In the backward pass, all
 * of `out` counts as part 0. */
struct strip {
    int part, first, remaining;
};

static inline HOST_DEVICE bool has_glu(const projection &op)
{
    return op.activation.hidden.data && activation_is_gated(op.activation.function);
}

static inline int panel_count(const projection &op)
{
    if (op.backward)
        return CEIL_DIV(op.inputs, PANEL);
    if (has_glu(op))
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

/* With a GLU, a panel's two strips are the same columns of gate and of up, so that one lane holds both its inputs. */
INLINE strip find_strip(const projection &op, int panel, int side)
{
    if (op.backward)
        return {0, panel * PANEL + side * STRIP, op.inputs - panel * PANEL - side * STRIP};
    if (has_glu(op))
        return {side, panel * STRIP, op.parts[0].outputs - panel * STRIP};
    return find_output_strip(op, panel, side);
}

INLINE unsigned word_of(const uint4 &bits, int index)
{
    return index == 0 ? bits.x : index == 1 ? bits.y : index == 2 ? bits.z : bits.w;
}

INLINE float element_of(const uint4 &bits, int index)
{
    return index % 2 ? high_to_float(word_of(bits, index / 2)) : low_to_float(word_of(bits, index / 2));
}

/* Packs the low 16 bits of two words, or with `half` set their high 16 bits, into one word. */
INLINE unsigned pack_halves(unsigned first, unsigned second, int half)
{
    return __byte_perm(first, second, half ? 0x7632 : 0x5410);
}

/* Returns the B fragment of mma number i, from the lane's vectors of four rows of a row-major matrix. */
INLINE uint2 b_fragment(const uint4 *rows, int i)
{
    return {pack_halves(word_of(rows[0], i / 2), word_of(rows[1], i / 2), i % 2),
            pack_halves(word_of(rows[2], i / 2), word_of(rows[3], i / 2), i % 2)};
}

/* Loads a vector from each of COUNT rows, and zeros past the first `rows`. One alignment check serves them all, so the
 * loads are issued together. */
template <int COUNT>
INLINE void load_rows(uint4 (&bits)[COUNT], const bf16 *from, size_t stride, int rows, int remaining)
{
    if (remaining <= 0 || (remaining >= VEC && is_aligned(from) && stride % VEC == 0)) {
        UNROLLED
        for (int i = 0; i < COUNT; i++, from += stride) {
            bits[i] = uint4{};
            if (i < rows && remaining > 0)
                bits[i] = *(const uint4 *)from;
        }
        return;
    }
    UNROLLED
    for (int i = 0; i < COUNT; i++, from += stride)
        bits[i] = load_packed(from, i < rows ? MIN(remaining, VEC) : 0);
}

template <int COUNT>
INLINE void store_rows(bf16 *to, size_t stride, int rows, int remaining, const uint4 (&bits)[COUNT])
{
    if (remaining >= VEC && is_aligned(to) && stride % VEC == 0) {
        UNROLLED
        for (int i = 0; i < COUNT; i++)
            if (i < rows)
                *(uint4 *)(to + i * stride) = bits[i];
    } else if (remaining > 0) {
        UNROLLED
        for (int i = 0; i < COUNT; i++)
            if (i < rows)
                store_packed(to + i * stride, remaining, bits[i]);
    }
}

/* Adds RANK_STEP terms of the LoRA expand to those of 16 rows that are `covered` by the span. The other rows keep their
 * accumulators even if the factor holds infinities, which multiplying by zero would not ensure. */
INLINE void mma_covered_rows(float (&acc)[VEC][4], const uint4 *intermediate, const uint4 (&factor)[VEC],
                             const bool *covered)
{
    const unsigned a_first[] = {intermediate[0].x, intermediate[1].x, intermediate[0].y, intermediate[1].y};
    const unsigned a_second[] = {intermediate[0].z, intermediate[1].z, intermediate[0].w, intermediate[1].w};
    UNROLLED
    for (int i = 0; i < VEC; i++) {
        float added[] = {acc[i][0], acc[i][1], acc[i][2], acc[i][3]};
        mma(added, a_first, factor[i].x, factor[i].y);
        mma(added, a_second, factor[i].z, factor[i].w);
        UNROLLED
        for (int j = 0; j < 4; j++)
            acc[i][j] = covered[j / 2] ? added[j] : acc[i][j];
    }
}

/* For each permuted row of a warp tile, its row of `intermediate`, or -1 if the span does not cover it. Lane i holds
 * entries i, i + WARP and so on. */
template <int M_TILES> using lane_rows = int[CEIL_DIV(16 * M_TILES, WARP)];

/* Adds RANK_STEP terms of the LoRA expand to a warp tile. `intermediate` points to the lane's vector in row 0, or is
 * NULL for zeros. */
template <int M_TILES>
INLINE void expand_step(panel_acc<M_TILES> &acc, const lane_rows<M_TILES> &rows, const bf16 *intermediate,
                        size_t stride, const uint4 (&factor_rows)[VEC])
{
    uint4 factor[VEC];
    UNROLLED
    for (int i = 0; i < VEC; i++) {
        const uint2 b_first = b_fragment(factor_rows, i), b_second = b_fragment(factor_rows + 4, i);
        factor[i] = {b_first.x, b_first.y, b_second.x, b_second.y};
    }
    UNROLLED
    for (int m = 0; m < M_TILES; m++) {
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
            mma_covered_rows(acc[m], bits, factor, covered);
    }
}

/* Adds the LoRA expand to the tile's permuted rows [first, end), which all belong to one span. */
template <int M_TILES>
INLINE void expand_span(panel_acc<M_TILES> &acc, const projection &op, expert_tile tile, int panel,
                        const lora_span &span, int first, int end)
{
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    lane_rows<M_TILES> rows;
    UNROLLED
    for (int i = 0; i * WARP < 16 * M_TILES; i++) {
        const int permuted_row = tile.first + i * WARP + threadIdx.x % WARP;
        rows[i] = permuted_row >= first && permuted_row < end ? input_row(op, permuted_row) : -1;
    }
    const int last_part = op.backward ? op.part_count - 1 : find_strip(op, panel, 1).part;
    for (int part = find_strip(op, panel, 0).part; part <= last_part; part++) {
        const struct factor factor = find_factor(op, span, part, !op.backward, tile.expert);
        if (!factor.values)
            continue;
        const strip lane_strip = find_strip(op, panel, g % 2);
        const int remaining = op.backward || lane_strip.part == part ? lane_strip.remaining - g / 2 * VEC : 0;
        const bf16 *from = (const bf16 *)factor.values + lane_strip.first + g / 2 * VEC;
        ROLLED
        for (int step = 0; step < span.rank; step += RANK_STEP) {
            MAIN_LOOP
            const int rank = step + t * VEC;
            uint4 factor_rows[VEC];
            load_rows(factor_rows, from + rank * factor.stride, factor.stride, span.rank - rank, remaining);
            const bf16 *intermediate =
                rank < span.rank ? bf16_row(op.intermediate, 0) + part * op.spans.rank + rank : NULL;
            expand_step<M_TILES>(acc, rows, intermediate, op.intermediate.stride, factor_rows);
        }
    }
}

/* A lane's vectors in one strip of `out`: one in every eighth row. */
struct lane_vectors {
    int first_row, rows;
    int part, first, remaining; /* as in `struct strip` */
    size_t offset, stride;      /* in elements of `out` */
};

INLINE lane_vectors find_lane_vectors(const projection &op, expert_tile tile, int panel, int side)
{
    const int row = tile.first + threadIdx.x % WARP / 4, lane_offset = threadIdx.x % 4 * VEC;
    const strip columns = find_strip(op, panel, side);
    const int first = columns.first + lane_offset;
    return {row,
            CEIL_DIV(tile.end - row, 8),
            columns.part,
            first,
            columns.remaining - lane_offset,
            row * op.out.stride + op.parts[columns.part].column + first,
            8 * op.out.stride};
}

/* Adds the current contents of `out`, which must be bf16, to the accumulators. */
template <int M_TILES>
INLINE void add_output(panel_acc<M_TILES> &acc, const projection &op, expert_tile tile, int panel)
{
    MAIN_LOOP
    uint4 bits[2][2 * M_TILES];
    UNROLLED
    for (int side = 0; side < 2; side++) {
        lane_vectors vectors = find_lane_vectors(op, tile, panel, side);
        load_rows(bits[side], (const bf16 *)op.out.data + vectors.offset, vectors.stride, vectors.rows,
                  vectors.remaining);
    }
    UNROLLED
    for (int r = 0; r < 2 * M_TILES; r++) {
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            acc[r / 2][i][r % 2 * 2] += element_of(bits[0][r], i);
            acc[r / 2][i][r % 2 * 2 + 1] += element_of(bits[1][r], i);
        }
    }
}

INLINE uint4 pack_vector(const float (&x)[VEC])
{
    return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

/* Stores the activation of a lane's vectors in `hidden`, and overwrites `up`. `gate` is read only if GATED. */
template <bool GATED, int COUNT>
INLINE void store_activation(const projection &op, const lane_vectors &vectors, const uint4 (&gate)[COUNT],
                             uint4 (&up)[COUNT])
{
    UNROLLED
    for (int r = 0; r < COUNT; r++) {
        const float scale = r < vectors.rows ? activation_scale(op.activation, vectors.first_row + 8 * r) : 0;
        float hidden[VEC];
        UNROLLED
        for (int i = 0; i < VEC; i++) {
            if constexpr (GATED) {
                const glu_factors f = glu_factors_of(op.glu, element_of(gate[r], i), element_of(up[r], i));
                hidden[i] = f.gate * f.up * scale;
            } else {
                const float root = relu(element_of(up[r], i));
                hidden[i] = root * root * scale;
            }
        }
        up[r] = pack_vector(hidden);
    }
    const struct tensor &to = op.activation.hidden;
    store_rows(bf16_row(to, vectors.first_row) + vectors.first, 8 * to.stride, vectors.rows, vectors.remaining, up);
}

/* Adds the bias, of the parts that have one, to the accumulators. */
template <int M_TILES> INLINE void add_bias(panel_acc<M_TILES> &acc, const projection &op, expert_tile tile, int panel)
{
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const lane_vectors vectors = find_lane_vectors(op, tile, panel, side);
        const projection_part &part = op.parts[vectors.part];
        if (!part.bias)
            continue;
        float bias[VEC];
        load_vector(bias, part.bias + (size_t)tile.expert * part.outputs + vectors.first, vectors.remaining);
        UNROLLED
        for (int r = 0; r < 2 * M_TILES; r++) {
            const float scale = op.bias_scales && r < vectors.rows ? op.bias_scales[vectors.first_row + 8 * r] : 1;
            UNROLLED
            for (int i = 0; i < VEC; i++)
                acc[r / 2][i][r % 2 * 2 + side] = fmaf(bias[i], scale, acc[r / 2][i][r % 2 * 2 + side]);
        }
    }
}

/* Adds the bias, and stores `out` and the activation, each if it is wanted. A kernel that serves only the BACKWARD pass
 * leaves out the code for the bias and the activation. */
template <bool BACKWARD = false, int M_TILES>
INLINE void store_panel(panel_acc<M_TILES> &acc, const projection &op, expert_tile tile, int panel)
{
    if (!BACKWARD)
        add_bias(acc, op, tile, panel);
    uint4 bits[2][2 * M_TILES];
    UNROLLED
    for (int side = 0; side < 2; side++) {
        const lane_vectors vectors = find_lane_vectors(op, tile, panel, side);
        UNROLLED
        for (int r = 0; r < 2 * M_TILES; r++) {
            float x[VEC];
            UNROLLED
            for (int i = 0; i < VEC; i++)
                x[i] = acc[r / 2][i][r % 2 * 2 + side];
            bits[side][r] = pack_vector(x);
            if (op.out.dtype == DTYPE_F32 && r < vectors.rows)
                store_vector((float *)op.out.data + vectors.offset + r * vectors.stride, vectors.remaining, x);
        }
        if (op.out.dtype != DTYPE_F32 && op.stores_out)
            store_rows((bf16 *)op.out.data + vectors.offset, vectors.stride, vectors.rows, vectors.remaining,
                       bits[side]);
    }
    if (BACKWARD || !op.activation.hidden.data)
        return;
    if (has_glu(op)) {
        store_activation<true>(op, find_lane_vectors(op, tile, panel, 0), bits[0], bits[1]);
    } else {
        UNROLLED
        for (int side = 0; side < 2; side++)
            store_activation<false>(op, find_lane_vectors(op, tile, panel, side), bits[side], bits[side]);
    }
}
