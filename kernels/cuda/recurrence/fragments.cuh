/* Tensor core matmuls on 16 x 16 fragments, and the tile layouts from which a warp loads them. */
#pragma once

#include "kernels/cuda/kernel.cuh"

constexpr int FRAGMENT = 16;

/* A row-major tile whose vectors are permuted within each row, so that a column of vectors in eight consecutive rows
 * lies in different banks. */
template <int ROW_COUNT, int COLUMN_COUNT> struct swizzled_tile {
    static constexpr int ROWS = ROW_COUNT, WIDTH = COLUMN_COUNT;
    bf16 elements[ROWS][WIDTH];

    INLINE bf16 *at(unsigned row, unsigned column)
    {
        constexpr unsigned ROW_VECTORS = WIDTH / VEC < 8 ? WIDTH / VEC : 8;
        return &elements[row][column ^ row / (8 / ROW_VECTORS) % ROW_VECTORS * VEC];
    }
};

/* A tile stored as contiguous 8 x 8 matrices. A warp can write it to global memory straight from fragments, and after a
 * plain copy to shared memory, ldmatrix reads it without bank conflicts. */
template <int ROWS, int WIDTH> struct blocked_tile {
    bf16 elements[ROWS / 8][WIDTH / 8][8][8];

    INLINE bf16 *at(unsigned row, unsigned column)
    {
        return &elements[row / 8][column / 8][row % 8][column % 8];
    }
};

/* The whole block starts to copy a structure into shared memory. */
template <int THREADS, class Value> INLINE void copy_struct_async(Value &to, const Value &from)
{
    constexpr unsigned COUNT = sizeof(Value) / sizeof(uint4);
    UNROLLED
    for (unsigned first = 0; first < COUNT; first += THREADS)
        if (first + THREADS <= COUNT || first + threadIdx.x < COUNT)
            cp_async((uint4 *)&to + first + threadIdx.x, (const uint4 *)&from + first + threadIdx.x, sizeof(uint4));
}

/* A lane holds four pairs of adjacent elements of a fragment. The next two functions return where a pair begins. */

INLINE int pair_row(int pair)
{
    return (int)(threadIdx.x % WARP / 4) + pair % 2 * 8;
}

INLINE int pair_column(int pair)
{
    return (int)(threadIdx.x % 4) * 2 + pair / 2 * 8;
}

/* A fragment in bf16. An A operand has the layout of `pair_row` and `pair_column`. */
struct operand_fragment {
    unsigned pairs[4];
};

/* A fragment of fp32 accumulators: the results of two mma, each 16 x 8. */
struct acc_fragment {
    float halves[2][4];

    INLINE float &at(int pair, int element)
    {
        return halves[pair / 2][pair % 2 * 2 + element];
    }

    INLINE void add_matmul(const operand_fragment &a, const operand_fragment &b)
    {
        mma(halves[0], a.pairs, b.pairs[0], b.pairs[1]);
        mma(halves[1], a.pairs, b.pairs[2], b.pairs[3]);
    }

    INLINE void add_scaled(float factor, const acc_fragment &other)
    {
        UNROLLED
        for (int i = 0; i < 8; i++)
            halves[i / 4][i % 4] = fmaf(factor, other.halves[i / 4][i % 4], halves[i / 4][i % 4]);
    }

    /* Sets each element to f(element, row, column). */
    template <class Function> INLINE void map(Function f)
    {
        UNROLLED
        for (int i = 0; i < 8; i++)
            at(i / 2, i % 2) = f(at(i / 2, i % 2), pair_row(i / 2), pair_column(i / 2) + i % 2);
    }

    INLINE operand_fragment packed()
    {
        return {{pack_bf16(at(0, 0), at(0, 1)), pack_bf16(at(1, 0), at(1, 1)), pack_bf16(at(2, 0), at(2, 1)),
                 pack_bf16(at(3, 0), at(3, 1))}};
    }
};

INLINE acc_fragment to_acc(const operand_fragment &a)
{
    acc_fragment acc;
    UNROLLED
    for (int pair = 0; pair < 4; pair++) {
        acc.at(pair, 0) = low_to_float(a.pairs[pair]);
        acc.at(pair, 1) = high_to_float(a.pairs[pair]);
    }
    return acc;
}

/* In the functions below, `row` and `column` count fragments of the tile as it is stored, before any transposition. */

template <class Tile> INLINE void store_fragment(Tile &tile, int row, int column, const operand_fragment &a)
{
    UNROLLED
    for (int pair = 0; pair < 4; pair++)
        *(unsigned *)tile.at(row * FRAGMENT + pair_row(pair), column * FRAGMENT + pair_column(pair)) = a.pairs[pair];
}

/* Loads a fragment's four 8 x 8 matrices into registers, in column-major or row-major order, each transposed or not. */
template <bool COLUMN_MAJOR, bool TRANSPOSED, class Tile>
INLINE operand_fragment load_fragment(Tile &tile, int row, int column)
{
    unsigned lane = threadIdx.x % WARP, matrix_row = COLUMN_MAJOR ? lane / 8 % 2 : lane / 16,
             matrix_column = COLUMN_MAJOR ? lane / 16 : lane / 8 % 2;
    const bf16 *start = tile.at(row * FRAGMENT + matrix_row * 8 + lane % 8, column * FRAGMENT + matrix_column * 8);
    operand_fragment operand;
    if constexpr (TRANSPOSED)
        ldmatrix_transposed(operand.pairs, start);
    else
        ldmatrix(operand.pairs, start);
    return operand;
}

template <class Tile> INLINE operand_fragment load_a(Tile &tile, int row, int column)
{
    return load_fragment<true, false>(tile, row, column);
}

template <class Tile> INLINE operand_fragment load_a_transposed(Tile &tile, int row, int column)
{
    return load_fragment<false, true>(tile, row, column);
}

template <class Tile> INLINE operand_fragment load_b(Tile &tile, int row, int column)
{
    return load_fragment<true, true>(tile, row, column);
}

template <class Tile> INLINE operand_fragment load_b_transposed(Tile &tile, int row, int column)
{
    return load_fragment<false, false>(tile, row, column);
}
