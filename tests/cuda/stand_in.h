/* A stand-in for a GPU, on which the tests run the CUDA module's own sources. It is a test tool, and never installed.
 *
 * It allows as little as CUDA promises:
 *   - a block's threads run one at a time in a shuffled order, each as far as it can go;
 *   - shared memory and fresh device memory are NaNs, and AddressSanitizer guards their ends;
 *   - the stream runs as late as it may, and the host cannot touch device memory;
 *   - an asynchronous copy lands at the wait that covers it, and its destination is NaNs until then;
 *   - a graph keeps the arguments that it was captured with, and nothing but the stream's work may be captured;
 *   - cuBLAS picks its order of summing by the size of a problem.
 *
 * The host's API is declared by the toolkit's own headers. Those in include/ replace the ones for device code.
 *
 * STAND_IN_SKIP=FILE:LINE leaves out that barrier or cp_async_wait, and STAND_IN_SKIP=FUNCTION that kind of wait.
 * STAND_IN_MEMORY=BYTES, STAND_IN_PROCESSORS=COUNT and STAND_IN_GPU=NAME describe the device.
 * STAND_IN_NO_GRAPH_MEMORY=1 leaves no memory for instantiating graphs.
 * STAND_IN_NCCL_FAULT=PATH makes NCCL report an error once that file exists. */
#pragma once

#include <cstdint>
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

} // namespace stand_in
