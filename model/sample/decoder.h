/* The decoder does continuous batching on one replica. Each step is one forward pass over the next tokens of as many
 * jobs as fit, whatever their adapters. A step may mix prefill and decoding. A replica with pipeline stages has a step
 * in flight for each stage, also between the calls here (step_pipeline.h).
 *
 * Tenants get equal shares of each step (step_scheduler.h) and of the KV cache (preemption.h), and a tenant's older
 * jobs come first. No decision depends on a clock or on anything that differs between ranks, so the ranks of a replica
 * stay in step by making the same calls. */
#pragma once

#include "model/model.h"
#include "model/sample/decode_job.h"
#include "model/sample/report.h"

#define DECODER_MAX_STEP_SEQUENCES 256
#define DECODER_MAX_ADDED 256 /* calls of decoder_add between two reports */

struct decoder;

/* Collective. Returns NULL on failure. Without a usable tokenizer in `directory`, the decoder refuses jobs that have
 * stop strings. */
struct decoder *decoder_create(struct model *model, const char *directory, struct error *err);
void decoder_destroy(struct decoder *decoder);

/* Collective. Queues a job, or refuses it in the next report. Its parameters must have passed sampling_params_resolve.
 * The adapter, which is NULL for the base model, must outlive the job. */
void decoder_add(struct decoder *decoder, const struct decode_request *request, const struct adapter *adapter);

/* Collective. Runs steps until some job ends, or until a few steps' work is done, so that training and new jobs do not
 * wait long. The report is valid until the next call of any function here. */
struct decode_report decoder_run(struct decoder *decoder);

/* Collective. Like decoder_run, but for a single step, so that a tool can measure it. With pipeline stages, that is
 * one tick. */
struct decode_report decoder_step(struct decoder *decoder);

/* Fails the job with that id, if the decoder still has it. A report then has its ending. */
void decoder_cancel(struct decoder *decoder, uint64_t id);

/* Collective. Drops all jobs, without reporting them. */
void decoder_clear(struct decoder *decoder);

/* Collective. Call before an adapter is freed. Drops the cached prefixes that have its key, and leaves no step in
 * flight that a job which the head has given up may still have. */
void decoder_forget_adapter(struct decoder *decoder, uint64_t cache_key);
