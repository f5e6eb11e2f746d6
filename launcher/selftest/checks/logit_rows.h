/* A few rows of logits with their cells, as the checks in logits.c, summaries.c and penalties.c use them. */
#pragma once

#include "launcher/selftest/checks/formula.h"

#define ROWS 5 /* rows that have cells; a large shape has more rows, without any */

/* The lists are on the host. If `first_cells` starts at 1, a cell belongs to no row, as in a batch's later chunks. */
struct logits logit_rows_make(struct harness *h, struct tensor values, const int32_t first_cells[ROWS + 1],
                              const struct cell *cells, int shards);

struct tensor logit_rows_logprobs(const struct logits *logits, int first_cell);

struct logits logit_rows_shard(struct logits whole, int shard);

/* Computes the logprobs as the ranks of a replica would, each from its own columns. */
void logit_rows_score_in_shards(struct harness *h, const struct logits *whole);

/* `choices` is on the host, and has `count` entries. */
void logit_rows_sample(struct harness *h, const struct logits *logits, struct tensor penalized,
                       const struct choice *choices, size_t count);

/* Uploads logits that a check has made on the host, as [ROWS][width], so that it can hold any device to a formula. */
struct tensor logit_rows_upload(struct harness *h, const float *x, int width);

bool logit_rows_cell_stands_for(const struct cell *cell, int token);

/* Returns the sum of exp(logit) over the tokens that a cell stands for, or over all tokens if `cell` is NULL. */
double logit_rows_mass(const struct cell *cell, const float *x, int width);

/* Holds each value to a tolerance that is a share of its own scale, so that a large one cannot hide a small one. */
void logit_rows_expect_each(struct harness *h, float *actual, const double *exact, const double *scales, int count,
                            enum precision precision, const char *where);

/* `cells` has the `count` cells of the row x, on the host. */
void logit_rows_expect_logprobs(struct harness *h, const float *x, int width, const struct cell *cells, int count);

/* Returns the likeliest token after `previous`, or the likeliest of all if that is -1. */
int logit_rows_next_best(const float *x, int width, int previous);

/* The formula of kernels/loss_gradient.h. The kernels call loss_gradient_at(), so the check must not. */
double logit_rows_loss_derivative(const struct loss_gradient *rule, double logprob);
