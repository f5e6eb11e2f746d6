/* A stand-in for a GPU, on which the tests run the CUDA module's own sources. It is a test tool, and never installed.
 *
 * It allows as little as CUDA promises:
 *   - a block's threads run one at a time in a shuffled order, each as far as it can go;
 *   - shared memory and fresh device memory are NaNs, and AddressSanitizer guards their ends;
 *   - the stream runs as late as it may, and the host cannot touch device memory;
 *   - a fragment's elements are in an order of the stand-in's own;
 *   - cuBLAS picks its order of summing by the size of a problem.
 *
 * The host's API is declared by the toolkit's own headers. Those in include/ replace the ones for device code.
 *
 * STAND_IN_SKIP=FILE:LINE leaves out that barrier, and STAND_IN_SKIP=FUNCTION that kind of wait.
 * STAND_IN_NCCL_FAULT=PATH makes NCCL report an error once that file exists. */
#pragma once

#include <cuda_runtime_api.h>
#include <functional>

namespace stand_in
{

/* Ends the process, for what a GPU would not forgive. */
[[noreturn]] void refuse(const char *what);

bool skips(const char *name);

void enqueue(cudaStream_t stream, std::function<void()> work);

/* While there are any, the stream also runs by itself, or a rank could wait for one that is not waiting. */
void count_communicators(int change);

void require_device_memory(const void *memory, size_t size);

cudaError_t launch(const cudaLaunchConfig_t *config, const void *kernel, std::function<void()> thread);
void run_grid(unsigned blocks, unsigned threads, size_t shared_size, const std::function<void()> &thread);

/* For device code. */
void block_barrier(const char *file, int line);
void warp_barrier(const char *file, int line);

/* Gives every lane's value, once all have come. */
const unsigned long long *warp_exchange(unsigned mask, unsigned long long value);

/* Copies the elements of a 16 x 16 matrix that this lane has: `lines` rows (or columns) from `first`, all along. */
void load_lines(float *to, const void *matrix, unsigned pitch, int first, int lines, bool along_memory);
void check_matrix(const void *matrix, size_t pitch_bytes);
void multiply_lines(float *out, const float *rows, const float *columns, const float *sums);

} // namespace stand_in
