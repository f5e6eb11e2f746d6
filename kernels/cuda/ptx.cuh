/* All of the module's inline PTX: tensor core instructions, matrix loads and asynchronous copies. The stand-in for a
 * GPU (tests/cuda) replaces this one header. The fragment layouts are those of the PTX manual: g is lane / 4, t is lane
 * % 4, and a register holds two bf16 elements, the first in its low half. */
#pragma once

#include <cuda_runtime.h>

/* Marks the start of a hot loop's body. From here to the end of the enclosing scope, the stand-in counts bank conflicts
 * and uncoalesced loads. */
#define MAIN_LOOP

/* The whole warp computes acc += a b, where a is 16 x 16 and b is 16 x 8. Each lane holds:
 *
 *     a[0]: row g, columns 2t and 2t + 1     a[1]: row g + 8     a[2], a[3]: the same, 8 columns further
 *     b0: rows 2t and 2t + 1, column g       b1: the same, 8 rows further
 *     acc[0], acc[1]: row g, columns 2t and 2t + 1               acc[2], acc[3]: row g + 8 */
__device__ __forceinline__ void mma(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1)
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* The whole warp loads four 8 x 8 matrices from shared memory. Lane 8i + r passes the address of row r of matrix i,
 * aligned to 16 bytes. out[i] gets row g, columns 2t and 2t + 1 of matrix i. */
__device__ __forceinline__ void ldmatrix(unsigned (&out)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
}

/* Loads like `ldmatrix`, except that out[i] gets rows 2t and 2t + 1, column g. */
__device__ __forceinline__ void ldmatrix_transposed(unsigned (&out)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
}

/* Starts to fill 16 bytes of shared memory with `size` bytes of global memory and then zeros. Both addresses are
 * aligned to 16 bytes. */
__device__ __forceinline__ void cp_async(void *to, const void *from, int size)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((unsigned)__cvta_generic_to_shared(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(size)
                 : "memory");
}

/* Commits the copies that this thread has started since its last commit, as one group. */
__device__ __forceinline__ void cp_async_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's newest groups are in flight. Other threads see the data only after a
 * barrier. */
template <int PENDING> __device__ __forceinline__ void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Returns 2^x, to about 22 bits. The result is exactly 1 at 0, and 0 at minus infinity. */
__device__ __forceinline__ float fast_exp2(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Rounds two floats to the nearest bf16, and packs them into one register. */
__device__ __forceinline__ unsigned pack_bf16(float low, float high)
{
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Returns a b + c for each of two pairs of bf16 numbers, rounded once. Subnormal numbers are kept. */
__device__ __forceinline__ unsigned fma_bf16(unsigned a, unsigned b, unsigned c)
{
    unsigned pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}
