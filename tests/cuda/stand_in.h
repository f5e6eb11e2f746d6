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
 * STAND_IN_CUBLAS=MODE chooses the algorithms that cuBLAS proposes: see cublas.cc.
 * STAND_IN_CUBLAS_UPGRADE=PATH makes cuBLAS report a newer version while that file exists.
 * STAND_IN_NCCL_FAULT=PATH makes NCCL report an error once that file exists.
 *
 * STAND_IN_COUNTS=PATH writes a line of JSON there for each kernel, when the stream is destroyed:
 *
 *     kernel, launches, mma     its name, how often it ran, and how many mma instructions its warps ran
 *     shared_instructions       the warps' loads, stores, ldmatrix and cp.async in shared memory, in MAIN_LOOP scopes
 *     bank_conflicts            the wavefronts that those need beyond one for each 128 bytes' worth of lanes
 *     global_loads              the warps' loads and cp.async from global memory, in MAIN_LOOP scopes
 *     excess_sectors            the 32-byte sectors that those touch beyond what their distinct bytes would fill
 *     offenders                 the same four for each source line that has conflicts or excess sectors
 *     bytes                     summed over launches: those `declared`, and the distinct ones `read` and `written`
 *     worst_launch              the same three for the launch whose declaration is furthest off
 *     barriers                  the barriers and cp_async_waits that it reached
 *
 * Accesses count as the source has them: one of a uint4 is one of 16 bytes, and neighbouring scalars are never merged.
 */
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
