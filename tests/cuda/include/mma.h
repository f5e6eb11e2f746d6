/* Matrix fragments. A lane has 2 x 4 elements of a sum, and the rows and columns of the factors that go into them. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <type_traits>

namespace nvcuda::wmma
{

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

inline int lane_top()
{
    return (threadIdx.x * 11 + 5) % 32 / 4 * 2;
}

inline int lane_left()
{
    return (threadIdx.x * 11 + 5) % 4 * 4;
}

template <class Use, int M, int N, int K, class Item, class Layout = void> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16 && std::is_same_v<Item, __nv_bfloat16>);
    float hidden[std::is_same_v<Use, matrix_a> ? 2 * 16 : 4 * 16];
};

template <> struct fragment<accumulator, 16, 16, 16, float> {
    static constexpr int num_elements = 8;
    float x[num_elements]; /* element i is at row i % 2 and column i / 2 */
};
typedef fragment<accumulator, 16, 16, 16, float> sums;

inline void fill_fragment(sums &to, float value)
{
    for (float &each : to.x)
        each = value;
}

template <class Use, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, __nv_bfloat16, Layout> &to, const __nv_bfloat16 *matrix, unsigned pitch)
{
    constexpr bool is_left = std::is_same_v<Use, matrix_a>;
    stand_in::load_lines(to.hidden, matrix, pitch, is_left ? lane_top() : lane_left(), is_left ? 2 : 4,
                         is_left == std::is_same_v<Layout, row_major>);
}

inline void load_matrix_sync(sums &to, const float *matrix, unsigned pitch, layout_t)
{
    stand_in::check_matrix(matrix, pitch * sizeof *matrix);
    for (int i = 0; i < sums::num_elements; i++)
        to.x[i] = matrix[(lane_top() + i % 2) * pitch + lane_left() + i / 2];
}

inline void store_matrix_sync(float *matrix, const sums &from, unsigned pitch, layout_t)
{
    stand_in::check_matrix(matrix, pitch * sizeof *matrix);
    for (int i = 0; i < sums::num_elements; i++)
        matrix[(lane_top() + i % 2) * pitch + lane_left() + i / 2] = from.x[i];
}

template <class Left, class Right> void mma_sync(sums &out, const Left &a, const Right &b, const sums &c)
{
    stand_in::multiply_lines(out.x, a.hidden, b.hidden, c.x);
}

} // namespace nvcuda::wmma
