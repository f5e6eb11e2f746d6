/* The parameters of a sample request, and its result. */
#pragma once

#include "model/config.h"

#define SAMPLING_MAX_COMPLETIONS 4096
#define SAMPLING_MAX_TOTAL_TOKENS (1 << 27)
#define SAMPLING_MAX_STOPS 256
#define SAMPLING_MAX_WIDTH 1024      /* entries in a row of a logprob table */
#define SAMPLING_MAX_CELLS (1 << 24) /* in all the tables of a request */
#define SAMPLING_TO_CONTEXT_END (-1)

/* Tokens and their logprobs, both [rows][width]. A width of 0 means that there is no table. */
struct logprob_table {
    int rows, width;
    const int32_t *tokens;
    const float *logprobs;
};

/* Fills the rows of the prompt's top-k table before `first_scored`. The tokens of those rows are 0. */
#define UNSCORED_LOGPROB (-99999.0F)

struct sampling_params {
    const int32_t *prompt;
    int prompt_length;
    int completion_count;
    int max_tokens; /* or SAMPLING_TO_CONTEXT_END */

    float temperature, top_p;
    int top_k;     /* 0 for no limit */
    uint64_t seed; /* a draw's random number depends only on this, the completion's index and the position */

    bool stops_at_end_token;
    const int32_t *stop_tokens;
    int stop_token_count;
    const char **stop_strings;
    int stop_string_count;

    int first_scored;   /* the first position of the prompt that gets logprobs or a top-k row; 0 for none */
    bool scores_prompt; /* the prompt's own tokens get their logprobs, from `first_scored` on */
    /* The API's topk_prompt_logprobs and topk_sample_logprobs: how many of the likeliest tokens to list at each
     * position. */
    int prompt_top, completion_top;
    /* The API's prompt_alt_tokens_k: how many tokens to draw at each position of the prompt after the first. */
    int alternatives;
    /* The API's target_prompt_logprobs: tokens to score at those positions, or -1 for none. `logprobs` is unused. */
    struct logprob_table targets;
    bool sparse_targets; /* the client sent the targets as a sparse tensor, and gets one back */
};

struct completion {
    int length;   /* in tokens, including the one that stopped the completion */
    bool stopped; /* a stop token or string ended it; otherwise it reached max_tokens */
    const int32_t *tokens;
    const float *logprobs; /* the model's own, before temperature, top-k and top-p */
    struct logprob_table top;
};

struct sample_result {
    int count, prompt_length;
    struct completion *completions;
    const float *prompt_logprobs;               /* NaN where not scored; NULL if none were asked for */
    struct logprob_table top;                   /* a row for each token of the prompt */
    struct logprob_table targets, alternatives; /* a row for each token of the prompt but the first */
    bool sparse_targets;
    int cached_tokens; /* how many of the prompt's tokens the prefix cache supplied */
};

/* Checks the parameters against the model, and replaces SAMPLING_TO_CONTEXT_END with a number of tokens. */
bool sampling_params_resolve(struct sampling_params *sampling, const struct model_config *config, struct error *err);
