/* Gets the encodings of the images in some batches, from the cache or else from the encoder, and puts them into a pass.
 *
 * Each image belongs to one rank of the first stage, which its digest decides. That rank encodes it, caches it, and
 * writes its rows where the others write zeros. The stage sums its embeddings anyway, which gives every rank the
 * rows. */
#pragma once

#include "model/pass/pass.h"

/* Sets the `encoding` of each of the batches' images that belong to this rank. The encoder borrows the pass buffer, so
 * this comes before pass_buffer_reserve, and may take memory from the KV cache in the same way.
 *
 * It is collective over the replica. After a failure, `blamed` has the image that there was no memory for, and is the
 * same on every rank. Either way, the caller ends with encodings_release. */
bool encodings_get(struct model *model, const struct batch *const *batches, int count, const struct image_rows **blamed,
                   struct error *err);

void encodings_release(struct model *model, const struct batch *batch);

/* Replaces the images' rows in this rank's term of the current row chunk's embeddings. */
void encodings_embed(const struct pass *pass, struct tensor embeddings);
