/* Products on the tensor cores in squares of 16 x 16, and the tiles that their operands come from. */
#pragma once

#include "kernels/cuda/kernel.cuh"

constexpr int SIDE = 16;

/* Row-major, but the chunks of a row are permuted so that the same chunk of eight rows lies in different banks. */
template <int ROW_COUNT, int ITEMS> struct swizzled_tile {
    static constexpr int ROWS = ROW_COUNT, WIDTH = ITEMS;
    bf16 items[ROWS][WIDTH];

    INLINE bf16 *at(unsigned row, unsigned column)
    {
        constexpr unsigned ACROSS = WIDTH / CHUNK < 8 ? WIDTH / CHUNK : 8;
        return &items[row][column ^ row / (8 / ACROSS) % ACROSS * CHUNK];
    }
};

/* In contiguous 8 x 8 matrices. A warp can write one of these to global memory straight from a fragment, and after a
 * plain copy to shared memory ldmatrix reads it without conflicts. */
template <int ROWS, int WIDTH> struct blocked_tile {
    bf16 items[ROWS / 8][WIDTH / 8][8][8];

    INLINE bf16 *at(unsigned row, unsigned column)
    {
        return &items[row / 8][column / 8][row % 8][column % 8];
    }
};

/* Starts a plain copy into shared memory, by the whole block. */
template <int THREADS, class Value> INLINE void copy_whole_async(Value &to, const Value &from)
{
    constexpr unsigned COUNT = sizeof(Value) / sizeof(uint4);
    UNROLLED
    for (unsigned first = 0; first < COUNT; first += THREADS)
        if (first + THREADS <= COUNT || first + threadIdx.x < COUNT)
            cp_async((uint4 *)&to + first + threadIdx.x, (const uint4 *)&from + first + threadIdx.x, sizeof(uint4));
}

/* A lane has four pairs of neighbouring items of a square. These say where each pair begins. */

INLINE int pair_row(int pair)
{
    return (int)(threadIdx.x % WARP / 4) + pair % 2 * 8;
}

INLINE int pair_column(int pair)
{
    return (int)(threadIdx.x % 4) * 2 + pair / 2 * 8;
}

/* A square in bf16. As a left operand it has the layout above. */
struct square_operand {
    unsigned pairs[4];
};

struct square_sums {
    float halves[2][4];

    INLINE float &at(int pair, int item)
    {
        return halves[pair / 2][pair % 2 * 2 + item];
    }

    INLINE void add_product(const square_operand &left, const square_operand &right)
    {
        mma(halves[0], left.pairs, right.pairs[0], right.pairs[1]);
        mma(halves[1], left.pairs, right.pairs[2], right.pairs[3]);
    }

    /* Sets each item to f(item, row, column). */
    template <class Function> INLINE void map(Function f)
    {
        UNROLLED
        for (int i = 0; i < 8; i++)
            at(i / 2, i % 2) = f(at(i / 2, i % 2), pair_row(i / 2), pair_column(i / 2) + i % 2);
    }

    INLINE square_operand packed()
    {
        return {{pack_bf16(at(0, 0), at(0, 1)), pack_bf16(at(1, 0), at(1, 1)), pack_bf16(at(2, 0), at(2, 1)),
                 pack_bf16(at(3, 0), at(3, 1))}};
    }
};

INLINE square_sums sums_of(const square_operand &left)
{
    square_sums sums;
    UNROLLED
    for (int pair = 0; pair < 4; pair++) {
        sums.at(pair, 0) = low_half(left.pairs[pair]);
        sums.at(pair, 1) = high_half(left.pairs[pair]);
    }
    return sums;
}

/* In the functions below, `row` and `column` count squares of the tile as it is stored. */

template <class Tile> INLINE void store_square(Tile &tile, int row, int column, const square_operand &left)
{
    UNROLLED
    for (int pair = 0; pair < 4; pair++)
        *(unsigned *)tile.at(row * SIDE + pair_row(pair), column * SIDE + pair_column(pair)) = left.pairs[pair];
}

/* The square's 8 x 8 matrices go to the registers down its columns or along its rows, each transposed or not. */
template <bool DOWN, bool TRANSPOSED, class Tile> INLINE square_operand load_square(Tile &tile, int row, int column)
{
    unsigned lane = threadIdx.x % WARP, down = DOWN ? lane / 8 % 2 : lane / 16,
             across = DOWN ? lane / 16 : lane / 8 % 2;
    const bf16 *start = tile.at(row * SIDE + down * 8 + lane % 8, column * SIDE + across * 8);
    square_operand operand;
    if constexpr (TRANSPOSED)
        ldmatrix_transposed(operand.pairs, start);
    else
        ldmatrix(operand.pairs, start);
    return operand;
}

template <class Tile> INLINE square_operand left_square(Tile &tile, int row, int column)
{
    return load_square<true, false>(tile, row, column);
}

template <class Tile> INLINE square_operand left_transposed(Tile &tile, int row, int column)
{
    return load_square<false, true>(tile, row, column);
}

template <class Tile> INLINE square_operand right_square(Tile &tile, int row, int column)
{
    return load_square<true, true>(tile, row, column);
}

template <class Tile> INLINE square_operand right_transposed(Tile &tile, int row, int column)
{
    return load_square<false, false>(tile, row, column);
}
