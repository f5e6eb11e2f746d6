/* A request for samples, and its answer. */
#pragma once

#include "model/config.h"

#define SAMPLING_MAX_SAMPLES 4096
#define SAMPLING_MAX_TOTAL_TOKENS (1 << 27)
#define SAMPLING_MAX_STOPS 256
#define SAMPLING_MAX_WIDTH 1024      /* of a table of logprobs */
#define SAMPLING_MAX_CELLS (1 << 24) /* in all the tables of a request */
#define SAMPLING_TO_CONTEXT_END (-1)

/* Tokens and their logprobs, in rows of `width`. A width of 0 is no table. */
struct logprob_table {
    int rows, width;
    const int32_t *tokens;
    const float *logprobs;
};
#define UNSCORED_LOGPROB (-99999.0F) /* with token 0, in a row of a top-k table that was not asked for */

struct sampling_params {
    const int32_t *prompt;
    int prompt_length;
    int sample_count;
    int max_tokens; /* or SAMPLING_TO_CONTEXT_END */

    float temperature, top_p;
    int top_k;     /* 0 for no limit */
    uint64_t seed; /* a draw depends on this, the sample's index and its position, and on nothing else */

    bool stops_at_end_token;
    const int32_t *stop_tokens;
    int stop_token_count;
    const char **stop_strings;
    int stop_string_count;

    int first_scored;             /* the prompt's tokens from this one on get their logprobs; 0 for none */
    bool scores_prompt;           /* and not only ranks the tokens that might have come there */
    int prompt_top, sample_top;   /* how many of the likeliest tokens to list at each position */
    int alternatives;             /* tokens to draw at each position of the prompt after the first */
    struct logprob_table targets; /* to score there, -1 for none; it has no logprobs */
    bool sparse_targets;
};

struct sample {
    int length;   /* it includes the token that stopped it */
    bool stopped; /* otherwise it ran out of tokens */
    const int32_t *tokens;
    const float *logprobs; /* the model's own, before temperature and cuts */
    struct logprob_table top;
};

struct sample_result {
    int count, prompt_length;
    struct sample *samples;
    const float *prompt_logprobs;               /* NaN where not scored; NULL if none were asked for */
    struct logprob_table top;                   /* a row for each token of the prompt */
    struct logprob_table targets, alternatives; /* a row for each but the first */
    bool sparse_targets;
    int cached_tokens; /* of the prompt, that did not have to be computed */
};

/* Checks the request, and turns SAMPLING_TO_CONTEXT_END into a number. */
bool sampling_params_resolve(struct sampling_params *sampling, const struct model_config *config, struct error *err);
