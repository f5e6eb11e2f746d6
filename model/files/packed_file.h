/* A shard's packed weights for a CPU: a mapping of a file in the cache directory, which all ranks that need the
 * shard share.
 *
 * The file holds the tensors at the offsets that the load plan gives them, and then their 64-bit XXH3 checksum. Its
 * name is a hash of all that decides its content: the model's fingerprints, the shard and the layout. The checksum is
 * verified whenever the file has been touched. The model's own files are read only if the packed file is missing or
 * damaged. */
#pragma once

#include "base/file.h"

#include <stdint.h>

struct load_plan;
struct model_identity;
struct weights_source;

struct packed_file {
    struct mapping mapping;
    uint64_t key;      /* the hash in the file's name, which also seeds its checksum */
    int descriptor;    /* -1 if the memory is the rank's own, and not a file's */
    uint64_t verified; /* the file's version when its checksum was last verified */
};

/* Maps the plan's packed file, after writing it if it is missing or damaged. If the cache directory cannot be used,
 * it packs the weights into memory of the rank's own. */
bool packed_file_load(struct packed_file *out, const struct load_plan *plan, const struct model_identity *identity,
                      const struct weights_source *source, struct error *err);

/* Returns whether the mapping still holds the right bytes. It is one system call, unless the file has been touched. */
bool packed_file_is_intact(struct packed_file *file);

/* A zeroed struct may be closed too. */
void packed_file_close(struct packed_file *file);
