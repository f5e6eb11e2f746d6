/* A request for samples, and its answer. */
#pragma once

#include "model/config.h"

#define SAMPLING_MAX_SAMPLES 4096
#define SAMPLING_MAX_TOTAL_TOKENS (1 << 27)
#define SAMPLING_MAX_STOPS 256
#define SAMPLING_TO_CONTEXT_END (-1)

struct sampling {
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

    int first_scored; /* the prompt's tokens from this one on get their logprobs; 0 for none */
};

struct sample {
    int length;   /* it includes the token that stopped it */
    bool stopped; /* otherwise it ran out of tokens */
    const int32_t *tokens;
    const float *logprobs; /* the model's own, before temperature and cuts */
};

struct samples {
    int count, prompt_length;
    struct sample *samples;
    const float *prompt_logprobs; /* NaN where not scored; NULL if none were asked for */
};

/* Checks the request, and turns SAMPLING_TO_CONTEXT_END into a number. */
bool sampling_resolve(struct sampling *sampling, const struct model_config *config, struct error *err);
