/* The decoder does continuous batching on one replica. Each step is one forward pass over the next tokens of as many
 * jobs as fit, whatever their adapters. A step may mix prefill and decoding.
 *
 * Older jobs come first. When the KV cache is full, or training needs its memory, the youngest sequences are preempted:
 * they lose their pages and are computed again later, which by batch invariance changes no result. No decision depends
 * on a clock or on anything that differs between ranks, so the ranks of a replica stay in step by making the same
 * calls. */
#pragma once

#include "model/model.h"
#include "model/sample/decode_job.h"

#define DECODER_MAX_STEP_SEQUENCES 256

struct decoder;

/* Collective. Returns NULL on failure. Without a usable tokenizer in `directory`, the decoder refuses jobs that have
 * stop strings. */
struct decoder *decoder_create(struct model *model, const char *directory, struct error *err);
void decoder_destroy(struct decoder *decoder);

/* Collective. Queues a job. Its parameters must have passed sampling_params_resolve. The adapter, which is NULL for the
 * base model, must outlive the job. */
bool decoder_add(struct decoder *decoder, const struct decode_request *request, const struct adapter *adapter,
                 struct error *err);

/* Collective. Runs steps until some job finishes, or until a few steps' work is done, so that training and new jobs do
 * not wait long. Moves the jobs that finished or failed to `finished`, where the caller owns them. */
void decoder_run(struct decoder *decoder, struct decode_job_list *finished);

/* Collective. Runs a single step of decoder_run, for a tool that measures it. Returns the step's number of rows. */
int decoder_step(struct decoder *decoder, struct decode_job_list *finished);

/* Fails the job with that id, if the decoder still has it. The next decoder_run hands the job back. */
void decoder_cancel(struct decoder *decoder, uint64_t id);

/* Drops the cached prefixes of an adapter whose weights are gone. */
void decoder_invalidate_prefixes(struct decoder *decoder, uint64_t cache_key);
