/* Packs a shard's weights on all of the rank's cores, and hands them over in order, a part at a time. Only two parts
 * are in memory at once, however large the shard is. */
#pragma once

#include "model/files/load_plan.h"

/* Takes the `size` bytes that belong at `offset` of the packed weights. It is called on the caller's thread, while the
 * other threads pack the next part. */
typedef bool packer_sink(void *context, size_t offset, const void *bytes, size_t size, struct error *err);

/* Weights that changed while they were packed would be served under the fingerprint of the old ones, so this fails
 * unless the files still have `files_version` at the end. */
bool packer_run(const struct load_plan *plan, const struct weights_source *source, uint64_t files_version,
                packer_sink *sink, void *context, struct error *err);
