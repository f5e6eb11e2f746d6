/* The weights' part of a model's fingerprint. Both plans come from load_plan_list_model, or from
 * vision_weights_list_alone: `stored` lists the model's files, and `random` its random weights. */
#pragma once

#include "model/files/load_plan.h"

/* Hashes one of `shares` equal parts of the weights, on the source's threads. The parts' hashes add up to the whole. */
bool weights_hash_share(const struct load_plan *stored, const struct load_plan *random,
                        const struct weights_source *source, size_t share, size_t shares, uint64_t *out,
                        struct error *err);

/* Returns the whole hash of random weights. */
uint64_t weights_hash_random(const struct load_plan *random);
