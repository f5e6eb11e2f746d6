/* Runs one mma and both kinds of ldmatrix on the stand-in. The lanes' operands come from the standard input, and their
 * results go to the standard output. */
#include "kernels/cuda/kernel.cuh"

#include <stdio.h>

struct operands {
    unsigned a[4], b[2];
    float sums[4];
    unsigned row[4]; /* the 16 bytes whose address the lane gives to ldmatrix */
};

struct results {
    float sums[4];
    unsigned plain[4], transposed[4];
};

struct rows {
    alignas(16) unsigned words[WARP][4];
};

static operands in[WARP];
static results out[WARP];

static void run_lane()
{
    const operands &own = in[threadIdx.x];
    results &result = out[threadIdx.x];
    memcpy(result.sums, own.sums, sizeof own.sums);
    mma(result.sums, own.a, own.b[0], own.b[1]);

    unsigned *row = shared<rows>().words[threadIdx.x * 7 % WARP]; /* rows need not be in order */
    memcpy(row, own.row, sizeof own.row);
    ldmatrix(result.plain, row);
    ldmatrix_transposed(result.transposed, row);
}

int main()
{
    if (fread(in, sizeof in, 1, stdin) != 1)
        return 1;
    stand_in::run_grid(1, WARP, sizeof(rows), run_lane);
    return fwrite(out, sizeof out, 1, stdout) != 1;
}
