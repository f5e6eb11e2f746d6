/* Emulates shuffles, votes, mma, ldmatrix and cp.async, as the PTX manual describes them. As in the manual, g is lane /
 * 4 and t is lane % 4. */
#include "tests/cuda/threads.h"

#include <immintrin.h>

using namespace stand_in;

namespace
{

constexpr unsigned UNDEFINED = 0xffffffff; /* a NaN as fp32, and two NaNs as bf16 */
constexpr unsigned MAX_COPIES = 256;       /* cp.async in flight per thread */

struct copy {
    words *to;
    const char *from;
    unsigned size, group;
};

struct copy_queue {
    unsigned started, finished, groups;
    copy ring[MAX_COPIES];
} queues[MAX_THREADS];

NO_SANITIZE void require_whole_mask(unsigned mask)
{
    if (mask != ~0U)
        refuse("only the mask of a whole warp is supported");
}

NO_SANITIZE void require_all_lanes(unsigned present)
{
    if (present != ~0U)
        refuse("mma and ldmatrix need all the lanes of a warp");
}

NO_SANITIZE void require_shared_vector(const void *address)
{
    size_t offset = (uintptr_t)address - (uintptr_t)shared_start;
    if (offset >= shared_size || offset + sizeof(words) > shared_size)
        refuse("ldmatrix or cp.async is given an address outside the block's shared memory");
    if (offset % sizeof(words) != 0)
        refuse("ldmatrix or cp.async is given a shared address that is not aligned to 16 bytes");
}

NO_SANITIZE void shuffle_warp(const operands *lanes, unsigned present, words *results)
{
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned source = lanes[lane].b.x % LANES;
        results[lane] = present >> source & 1 ? lanes[source].a : (words)UNDEFINED;
    }
}

NO_SANITIZE void ballot_warp(const operands *lanes, unsigned present, words *results)
{
    unsigned votes = 0;
    for (unsigned lane = 0; lane < LANES; lane++)
        votes |= lanes[lane].a.x << lane;
    for (unsigned lane = 0; lane < LANES; lane++)
        results[lane] = votes & present;
}

/* These two functions are ldmatrix without and with .trans. The operand of lane 8i + r is row r of matrix i. */
NO_SANITIZE void distribute_rows(const operands *lanes, unsigned present, words *results)
{
    require_all_lanes(present);
    for (unsigned g = 0; g < 8; g++)
        for (unsigned t = 0; t < 4; t++)
            results[4 * g + t] = words{lanes[g].a[t], lanes[8 + g].a[t], lanes[16 + g].a[t], lanes[24 + g].a[t]};
}

NO_SANITIZE void distribute_columns(const operands *lanes, unsigned present, words *results)
{
    require_all_lanes(present);
    for (unsigned t = 0; t < 4; t++) {
        const operands *even = lanes + 2 * t, *odd = even + 1;
        for (unsigned pair = 0; pair < 4; pair++) { /* pairs of columns */
            words upper = {even[0].a[pair], even[8].a[pair], even[16].a[pair], even[24].a[pair]};
            words lower = {odd[0].a[pair], odd[8].a[pair], odd[16].a[pair], odd[24].a[pair]};
            results[4 * (2 * pair) + t] = (upper & 0xffff) | lower << 16;
            results[4 * (2 * pair + 1) + t] = upper >> 16 | (lower & 0xffff0000);
        }
    }
}

/* The products are exact. They are added in an order of the stand-in's own, since the manual gives none. */
NO_SANITIZE __attribute__((target("avx2,fma"))) void multiply_warp(const operands *lanes, unsigned present,
                                                                   words *results)
{
    typedef unsigned row_bits __attribute__((ext_vector_type(8)));
    require_all_lanes(present);
    if (counting)
        count_mma();
    __m256 b[16]; /* by row */
    for (unsigned half = 0; half < 2; half++)
        for (unsigned t = 0; t < 4; t++) {
            row_bits pairs;
            for (unsigned g = 0; g < 8; g++)
                pairs[g] = lanes[4 * g + t].b[half];
            b[8 * half + 2 * t] = (__m256)(pairs << 16);
            b[8 * half + 2 * t + 1] = (__m256)(pairs & 0xffff0000);
        }
    for (unsigned g = 0; g < 8; g++) {
        __m256 sums[2] = {}; /* rows g and g + 8 */
#pragma unroll
        for (unsigned t = 0; t < 4; t++)
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                row_bits pair = lanes[4 * g + t].a[i];
                unsigned column = 8 * (i / 2) + 2 * t;
                sums[i % 2] += (__m256)(pair << 16) * b[column] + (__m256)(pair & 0xffff0000) * b[column + 1];
            }
#pragma unroll
        for (unsigned t = 0; t < 4; t++) {
            __m128 lane_sums = {sums[0][2 * t], sums[0][2 * t + 1], sums[1][2 * t], sums[1][2 * t + 1]};
            results[4 * g + t] = (words)(lane_sums + (__m128)lanes[4 * g + t].c);
        }
    }
}

} // namespace

NO_SANITIZE words stand_in::shuffle(unsigned mask, words value, unsigned source_lane, int line)
{
    require_whole_mask(mask);
    return warp_execute(value, source_lane, 0, shuffle_warp, line);
}

NO_SANITIZE unsigned stand_in::ballot(unsigned mask, bool vote, int line)
{
    require_whole_mask(mask);
    return warp_execute((unsigned)vote, 0, 0, ballot_warp, line).x;
}

NO_SANITIZE words stand_in::multiply_matrices(words a, words b, words sums, int line)
{
    return warp_execute(a, b, sums, multiply_warp, line);
}

/* A lane reads its row before the other lanes have arrived, so ldmatrix does not act as a barrier for their writes. */
NO_SANITIZE words stand_in::load_matrices(const void *row, bool transposed, int line)
{
    require_shared_vector(row);
    if (counting)
        count_access(__builtin_return_address(0), LOAD, row, sizeof(words));
    return warp_execute(*(const words *)row, 0, 0, transposed ? distribute_columns : distribute_rows, line);
}

NO_SANITIZE void stand_in::start_copy(void *to, const void *from, int size)
{
    copy_queue &queue = queues[threadIdx.x];
    require_shared_vector(to);
    if ((uintptr_t)from % sizeof(words) != 0 || size < 0 || size > (int)sizeof(words))
        refuse("cp.async takes up to 16 bytes from an address that is aligned to 16");
    require_device_memory(from, (size_t)size);
    if (queue.started - queue.finished == MAX_COPIES)
        refuse("a thread has too many asynchronous copies under way");
    if (counting) {
        count_access(__builtin_return_address(0), LOAD, from, (size_t)size);
        count_access(__builtin_return_address(0), STORE, to, sizeof(words));
    }
    copy &added = queue.ring[queue.started++ % MAX_COPIES];
    added.to = (words *)to;
    added.from = (const char *)from;
    added.size = (unsigned)size;
    added.group = queue.groups;
    *added.to = UNDEFINED;
}

NO_SANITIZE void stand_in::commit_copies()
{
    queues[threadIdx.x].groups++;
}

NO_SANITIZE void stand_in::finish_copies(unsigned pending_groups)
{
    typedef unsigned char bytes __attribute__((ext_vector_type(16)));
    const bytes offsets = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (copy_queue &queue = queues[threadIdx.x]; queue.finished != queue.started; queue.finished++) {
        const copy &oldest = queue.ring[queue.finished % MAX_COPIES];
        if (oldest.group + pending_groups >= queue.groups)
            break;
        *oldest.to = *(const words *)oldest.from & (words)(offsets < (unsigned char)oldest.size);
    }
}

NO_SANITIZE void stand_in::reset_copies(unsigned thread)
{
    queues[thread].started = queues[thread].finished = queues[thread].groups = 0;
}
