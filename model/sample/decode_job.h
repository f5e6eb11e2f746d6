/* A decode job is a sample request on a worker: its parameters and its sequences. */
#pragma once

#include "base/memory.h"
#include "model/lora/adapter.h"
#include "model/sample/penalty_lists.h"
#include "model/sample/reasoning.h"
#include "model/sample/stop_strings.h"

#include <sys/queue.h>

/* What the head sends a replica to start a decode job. */
struct decode_request {
    uint64_t id;
    /* Only jobs with the same key share cached prefixes. It is the adapter's handle or, for the base model, a handle
     * that belongs to the tenant. */
    uint64_t cache_key;
    uint64_t tenant; /* a handle of the tenant whose share of the steps and of the KV cache the job uses */
    struct sampling_params sampling;
};

enum page_kind { PAGE_FULL, PAGE_WINDOW, PAGE_KINDS }; /* see pages.h */

/* A sequence's pages of one kind, with an entry for every KV_PAGE positions. It has those in [first, end). */
struct page_table {
    int *pages; /* indexes into `all` of struct page_pool */
    int first, end;
};

/* A list of tokens with its pages in the KV cache. A job's first sequence is its prompt, and each completion has
 * another.
 *
 * The prompt's sequence holds all of the prompt but its last token. Each completion shares the prompt's full pages,
 * copies its partial page, and starts by computing that last token. So the prompt is computed once, and a completion's
 * first token is drawn in the same way as its later ones. */
struct sequence {
    struct decode_job *job;
    int length;   /* tokens known so far, the prompt's included */
    int computed; /* how many of them have their keys and values in the pages, or are in a step in flight */
    struct page_table tables[PAGE_KINDS];
    struct state_slot *state; /* its recurrent state, if the model has any and the sequence has been scheduled */
    int matched;              /* of a prompt: how many of its first tokens have pages in the prefix cache */
    int chosen_rows;          /* how many of its tokens have been chosen for the step that is being scheduled */
    bool awaits_token;        /* a step in flight draws its next one */
    bool finished;
    int32_t *tokens;            /* a completion's drawn tokens, without the prompt */
    struct reasoning reasoning; /* where a completion stands in its reasoning budget */
};

struct decode_job {
    TAILQ_ENTRY(decode_job) link;
    struct job_queue *queue; /* its tenant's: see job_queues.h */
    uint64_t id, cache_key;
    const struct adapter *adapter;
    struct sampling_params sampling; /* without the biases, which are in `penalties` */
    struct sequence *sequences;      /* [1 + completion_count] */
    struct penalty_lists *penalties; /* [completion_count]; NULL if the request has no penalties */
    int next_output;                 /* the first position of the prompt whose logits may still be needed */
    int unfinished;                  /* how many completions are still being decoded */
    int rows_in_flight;              /* in steps that have begun, and whose outputs have not been delivered */
    int cached_tokens;               /* how many of the prompt's tokens the prefix cache supplied */
    /* Part of the prompt has been scheduled. `cached_tokens` is then final, because after a preemption the prompt may
     * match pages that it computed itself. */
    bool prefill_begun;
    /* A reference to the encoding of the image at which the prompt stands, so that the steps of one image do not each
     * encode it, whatever the image cache's budget is. It may be NULL. The decoder releases it. */
    struct encoding *encoding;
    bool failed;
    struct error error;
    struct arena arena; /* owns all the job's arrays */
};

TAILQ_HEAD(decode_job_list, decode_job);

/* Creates a job with its own copy of the request. The adapter, which is NULL for the base model, must outlive the
 * job. */
struct decode_job *decode_job_create(const struct decode_request *request, const struct adapter *adapter,
                                     int vocab_size, struct error *err);
void decode_job_destroy(struct decode_job *job);

static inline bool decode_job_has_ended(const struct decode_job *job)
{
    return job->failed || job->unfinished == 0;
}

static inline bool sequence_is_prompt(const struct sequence *sequence)
{
    return sequence == sequence->job->sequences;
}

static inline bool sequence_has_pages(const struct sequence *sequence)
{
    return sequence->tables[PAGE_FULL].end > 0;
}

/* Returns whether the sequence is a completion that has its pages, and needs only one row for each further token. */
static inline bool sequence_is_decoding(const struct sequence *sequence)
{
    return !sequence_is_prompt(sequence) && sequence_has_pages(sequence) && sequence->computed >= sequence->length - 1;
}

/* Returns a completion's index among those of its job. */
static inline int sequence_completion_index(const struct sequence *sequence)
{
    return (int)(sequence - sequence->job->sequences) - 1;
}

/* Returns the cells that are wanted of a position when the sequence next computes it. There are none at a position that
 * is computed again after a preemption. */
struct wanted_cells sequence_wanted_cells(const struct sequence *sequence, int position);

/* Returns the token at a position, which counts from the start of the prompt. */
int32_t sequence_token(const struct sequence *sequence, int position);

/* Returns the token that a completion's reasoning budget forces next, or -1 if its next token is drawn. */
int32_t sequence_forced_token(const struct sequence *sequence);

/* Returns the sampling parameters and the random number with which a completion's next token is drawn. */
struct choice sequence_next_draw(const struct sequence *sequence);

/* Returns the penalties of the sequence's next draw, or NULL if there are none. They and their lists stay as they are
 * until sequence_extend. */
const struct row_penalties *sequence_penalties(const struct sequence *sequence);

/* Appends a drawn token to a completion, and marks the completion finished at a stop condition or at max_tokens.
 * Returns whether it met a stop condition. A logprob that is not finite fails the job. */
bool sequence_extend(struct sequence *sequence, struct cell drawn, const struct model_config *config,
                     const struct token_strings *token_bytes);
