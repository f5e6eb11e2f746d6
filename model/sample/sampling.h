/* The parameters of a sample request, and its result. */
#pragma once

#include "kernels/ops/logits.h"
#include "model/input.h"

#define SAMPLING_MAX_COMPLETIONS 4096
#define SAMPLING_MAX_TOTAL_TOKENS (1 << 27)
#define SAMPLING_MAX_STOPS 256
#define SAMPLING_MAX_STOP_BYTES 1024 /* of one stop string */
#define SAMPLING_MAX_WIDTH 1024      /* entries in a row of a logprob table */
#define SAMPLING_MAX_CELLS (1 << 24) /* in all the tables of a request */
#define SAMPLING_MAX_PENALTY 2       /* the magnitude of a presence or frequency penalty */
#define SAMPLING_MAX_BIAS 100        /* the magnitude of a logit bias */
#define SAMPLING_TO_CONTEXT_END (-1)

/* Tokens and their logprobs, both [rows][width]. A width of 0 means that there is no table. */
struct logprob_table {
    int rows, width;
    const int32_t *tokens;
    const float *logprobs;
};

/* The API's target_prompt_logprobs: a tensor of shape [rows][width], with a row for each token of the prompt but the
 * first. A width of 0 means that there is none. Only the entries that name a token are held, in CSR form, so the shape
 * costs nothing. */
struct target_table {
    int rows, width;
    bool sparse;               /* the client sent a sparse tensor, and gets one back */
    int count;                 /* of entries */
    const int32_t *row_starts; /* [rows + 1]: row i has the entries [row_starts[i], row_starts[i + 1]) */
    const int32_t *columns;    /* [count]; NULL on the workers */
    const int32_t *tokens;     /* [count], in a request */
    const float *logprobs;     /* [count], in a result */
};

/* Changes to the logits before a completion's draw: see kernels/penalties.h. They never change a logprob that is
 * returned. A zeroed structure changes nothing. */
struct penalties {
    /* Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or the completion so
     * far. 0 stands for 1. */
    float repetition;
    float presence;                  /* is subtracted from the logits of the tokens in the completion so far */
    float frequency;                 /* likewise, once for each time that the token is there */
    const struct logit_bias *biases; /* in the order of their tokens, each of which is there once */
    int bias_count;
};

/* Ends a completion's reasoning. Once `tokens` tokens have been drawn in it, not counting `opening`, the next tokens
 * are `closing`. The budget no longer applies after the model has drawn `closing[0]` by itself. */
struct reasoning_budget {
    int tokens;      /* 0 for no limit */
    int32_t opening; /* the token that opens the reasoning, or -1 if the prompt has opened it */
    const int32_t *closing;
    int closing_count;
};

struct sampling_params {
    const int32_t *prompt;
    int prompt_length;
    int completion_count;
    struct input_images images; /* of the prompt */
    int max_tokens;             /* or SAMPLING_TO_CONTEXT_END */

    float temperature, top_p;
    int top_k;     /* 0 for no limit */
    uint64_t seed; /* a draw's random number depends only on this, the completion's index and the position */
    float min_p;   /* leaves out the tokens that are less likely than this fraction of the likeliest; 0 for none */
    struct penalties penalties;
    struct reasoning_budget reasoning_budget;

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
    struct target_table targets;
    bool records; /* the API's record_stability_info: keep a summary of the softmax behind each drawn token */
};

struct completion {
    int length;   /* in tokens, including the one that stopped the completion */
    bool stopped; /* a stop token or string ended it; otherwise it reached max_tokens */
    const int32_t *tokens;
    const float *logprobs; /* the model's own, before penalties, temperature and cutoffs */
    struct logprob_table top;
};

struct sample_result {
    int count, prompt_length;
    struct completion *completions;
    const float *prompt_logprobs;      /* NaN where not scored; NULL if none were asked for */
    struct logprob_table top;          /* a row for each scored token of the prompt, which are its last `top.rows` */
    struct logprob_table alternatives; /* a row for each token of the prompt but the first */
    struct target_table targets;
    int cached_tokens; /* how many of the prompt's tokens the prefix cache supplied */
};

/* Checks the parameters against the model, and replaces SAMPLING_TO_CONTEXT_END with a number of tokens. */
bool sampling_params_resolve(struct sampling_params *sampling, const struct model_config *config, struct error *err);

/* The cells (model/pass/batch.h) that a sample wants of the logits at one position, in the order in which they lie. */
struct wanted_cells {
    int next; /* 1 for the next token, drawn or the prompt's own; 0 if the logits are not needed at all */
    int top, targets, alternatives;
    int summary; /* SUMMARY_CELLS or 0 */
};

/* The most cells that a position can have. */
#define SAMPLING_MAX_POSITION_CELLS (1 + 3 * SAMPLING_MAX_WIDTH)

/* Positions count from the start of the prompt. From the prompt's last one on, they belong to a completion. */
struct wanted_cells sampling_wanted_cells(const struct sampling_params *sampling, int position);

static inline int wanted_cells_count(struct wanted_cells cells)
{
    return cells.next + cells.top + cells.targets + cells.alternatives + cells.summary;
}
