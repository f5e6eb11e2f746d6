/* Works out which model a folder holds.
 *
 * A model's fingerprint is a hash of the settings that change its logprobs, and of every element of the weights that it
 * computes with. It depends on their values alone: not on the folder, the spelling of config.json, the division into
 * files, or the precision in which the same values are stored. Runs and checkpoints store it, so the fingerprint of a
 * given model must never change.
 *
 * The vision model has a fingerprint of its own, which also covers the image processor's settings. So a model keeps its
 * runs and checkpoints whether or not it is served with images.
 *
 * Reading all the weights takes long, so ranks that see the same files each hash a share of them. The result is then
 * remembered in the cache directory, under the files' version (safetensors.h). */
#pragma once

#include "collectives/world.h"
#include "model/files/weights.h"

/* Fills in `identity`, which must be zeroed or hold an earlier result. If the files have not changed since that result,
 * they are not hashed again, even without a cache directory.
 *
 * The call is collective over `peers`, but each rank gets the identity of the files that it sees itself. The vision
 * model is the exception: either all have the same one, or all have a refusal.
 *
 * A rank that has already failed takes part with a NULL source. It then gets false, and `err` is left alone. */
bool identity_find(const struct weights_source *source, struct communicator *peers, struct model_identity *identity,
                   struct error *err);

/* Fails, and says what has changed, unless the model in `directory` still has each fingerprint that it had before.
 */
bool identity_check_unchanged(const struct model_identity *before, const struct model_identity *now,
                              const char *directory, struct error *err);
