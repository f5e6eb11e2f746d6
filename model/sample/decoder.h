/* Continuous batching: every step feeds the next tokens of as many jobs as fit, whatever their adapters.
 *
 * Older jobs come first. When the cache is full, or training needs its memory, the youngest sequences lose their pages
 * and are computed again later, which by batch invariance changes nothing. No decision looks at a clock or at a rank's
 * own state, so the ranks of a replica stay in step by making the same calls. */
#pragma once

#include "model/model.h"
#include "model/sample/decode_job.h"

#define DECODER_STEP_SEQUENCES 256

struct decoder;

/* Collective. Without a usable tokenizer in `directory`, jobs with stop strings are refused. */
struct decoder *decoder_create(struct model *model, const char *directory, struct error *err);
void decoder_destroy(struct decoder *decoder);

/* Collective. The sampling must have been resolved. */
bool decoder_add(struct decoder *decoder, const struct decode_request *request, const struct adapter *adapter,
                 struct error *err);

/* Collective. Decodes until some job is finished or a slice of work is done, and moves finished jobs to `finished`. */
void decoder_run(struct decoder *decoder, struct decode_job_list *finished);

/* Collective. One of those steps, for a tool that measures it. Returns how many rows it had. */
int decoder_step(struct decoder *decoder, struct decode_job_list *finished);

/* Fails the job, if it is still there. */
void decoder_cancel(struct decoder *decoder, uint64_t id);

/* Drops what the prefix cache has under that key. */
void decoder_forget(struct decoder *decoder, uint64_t cache_key);
