/* A stand-in for a GPU: an emulator on which the tests run the CUDA module's own sources. It is a test tool, and is
 * never installed.
 *
 * It guarantees no more than CUDA does, so that code which relies on more fails:
 *   - a block's threads run one at a time in a shuffled order, each until it has to wait;
 *   - shared memory and fresh device memory are NaNs, and AddressSanitizer guards their ends;
 *   - the stream runs its work as late as it may, and the host cannot touch device memory;
 *   - a cp.async completes only at the wait that covers it, and its destination is NaNs until then;
 *   - a graph keeps the arguments that it was captured with, and only work on the stream may be captured;
 *   - cuBLAS picks its order of summation by the size of a problem.
 *
 * The toolkit's own headers declare the host API. The headers in include/ replace those for device code.
 *
 * STAND_IN_SKIP=FILE:LINE leaves out that barrier or cp_async_wait.
 * STAND_IN_SKIP=FUNCTION makes cudaStreamSynchronize or cudaEventSynchronize return without waiting.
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
 *     offenders                 the four counts above, for each source line that has conflicts or excess sectors
 *     bytes                     summed over launches: the bytes `declared`, and the distinct ones `read` and `written`
 *     worst_launch              those three numbers for the launch whose declaration is furthest off
 *     barriers                  the barriers and cp_async_waits that the kernel reached
 *
 * Accesses are counted as the source has them: a uint4 is one access of 16 bytes, and adjacent scalars are never
 * merged. */
#pragma once

#include <cstdint>
#include <cuda_runtime_api.h>
#include <functional>

namespace stand_in
{

/* Prints the message and aborts. It is called for anything that a real GPU or library would not allow. */
[[noreturn]] void refuse(const char *what);

/* Returns whether STAND_IN_SKIP names this function. */
bool is_skipped(const char *name);

/* Appends work to the stream, or to the graph that the stream is capturing. */
void enqueue(cudaStream_t stream, std::function<void()> work);

/* Adjusts the count of NCCL communicators. While there are any, an idle stream also runs its work without the host
 * waiting for it. Otherwise a rank could wait forever for a peer whose transfer never starts. */
void add_communicators(int change);

/* Aborts unless the whole range is allocated device memory. */
void require_device_memory(const void *memory, size_t size);

/* Checks the configuration and enqueues a kernel. `thread` is called once for each thread of the grid. */
cudaError_t launch(const cudaLaunchConfig_t *config, const void *kernel, std::function<void()> thread);

} // namespace stand_in
