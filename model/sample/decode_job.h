/* A request for samples while it is being decoded. */
#pragma once

#include "base/memory.h"
#include "model/files/detokenizer.h"
#include "model/lora/adapter.h"
#include "model/sample/sampling.h"

#include <sys/queue.h>

/* What a `struct logprob_table` of the answer shows, while it is being filled. */
struct writable_table {
    int32_t *tokens;
    float *logprobs;
};

/* What a job is to compute, and with what. */
struct decode_request {
    uint64_t id;
    uint64_t cache_key; /* jobs that have the same one have the same weights, and may share prefixes */
    bool urgent;        /* it goes before the jobs that are there */
    struct sampling_params sampling;
};

/* Tokens that pass through the KV cache. A job has one for each sample, after one for its prompt.
 *
 * The prompt's sequence holds all of the prompt but its last token. Each sample shares its full pages, copies the
 * rest, and starts by feeding that last token. So the prompt is computed once, and every draw is made the same way. */
struct sequence {
    struct decode_job *job;
    int length;   /* tokens known so far, the prompt's included */
    int computed; /* how many of them have their keys and values in the pages */
    int *pages;
    void **addresses; /* of those pages, as they were when its last step began */
    int page_count;
    struct state *state; /* in a recurrent model, while it has pages */
    int matched;         /* of a prompt: where it leaves those that the prefix cache knows */
    bool finished;
    int32_t *tokens; /* those drawn */
    float *logprobs;
    struct writable_table top;
};

struct decode_job {
    TAILQ_ENTRY(decode_job) link;
    uint64_t id, cache_key;
    const struct adapter *adapter;
    struct sampling_params sampling;
    struct sequence *sequences; /* [1 + sample_count] */
    float *prompt_logprobs;
    struct writable_table top, targets, alternatives;
    int first_output; /* the first position of the prompt whose logits are needed */
    int unfinished;

    /* Once it is finished, one or the other. */
    struct sample_result answer;
    bool failed;
    struct error error;

    struct arena arena;
};

TAILQ_HEAD(decode_job_list, decode_job);

/* Copies the sampling. The adapter, NULL for the base model, must outlive the job. */
struct decode_job *decode_job_create(const struct decode_request *request, const struct adapter *adapter,
                                     struct error *err);
void decode_job_destroy(struct decode_job *job);
void decode_job_list_destroy(struct decode_job_list *jobs); /* leaves it empty */

static inline bool sequence_is_prompt(const struct sequence *sequence)
{
    return sequence == sequence->job->sequences;
}

int32_t sequence_token(const struct sequence *sequence, int position);

/* How the sample's next token is to be drawn. */
struct choice sequence_next_draw(const struct sequence *sequence);

/* Adds a drawn token, and finishes the sample if that stops it. */
void sequence_extend(struct sequence *sequence, int32_t token, float logprob, const struct model_config *config,
                     const struct detokenizer *detokenizer);
