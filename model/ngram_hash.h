/* The settings of hashed n-gram embeddings, and the hash that follows from them.
 *
 * Each layer that has such embeddings has a table of its own. For each n from 2 to `size`, the n tokens that end at a
 * position are hashed by `heads_per_ngram` heads. A head has its own range of the table's rows, whose number is a
 * prime. A position's embedding is the heads' rows side by side. */
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <stdint.h>

#define MAX_NGRAM_SIZE 8
#define MAX_NGRAM_HEADS 64
#define MAX_NGRAM_TABLES 16

struct ngram_settings {
    int size, heads_per_ngram;
    int width;         /* of an embedding */
    int min_head_rows; /* the primes are the first that are at least this, table after table */
    int seed;
    int end_token;           /* no n-gram reaches back past it, and it stands for all tokens that are out of reach */
    int row_multiple, parts; /* the files pad a table's rows to a multiple, and cut it into this many tensors at most */
};

/* Reads all keys about n-grams but the list of layers. */
bool ngram_settings_read(const json_t *json, int hidden_size, int vocab_size, struct ngram_settings *out,
                         struct error *err);

static inline int ngram_heads(const struct ngram_settings *settings)
{
    return (settings->size - 1) * settings->heads_per_ngram;
}

/* The hash of one table. The lists are 64 bits wide, as the files store them. */
struct ngram_hash {
    struct ngram_settings settings;
    int64_t multipliers[MAX_NGRAM_SIZE];
    int64_t head_rows[MAX_NGRAM_HEADS], first_rows[MAX_NGRAM_HEADS];
    int rows, part_rows; /* of the table with its padding, and of each of its parts but the last */
};

/* `table` counts the layers before this one that have a table. */
struct ngram_hash ngram_hash_make(const struct ngram_settings *settings, int vocab_size, int table);

/* Sets each head's row of the table. tokens[i] is the token i positions before the one that is embedded, or is negative
 * if the sequence does not go back so far. */
void ngram_hash_rows(const struct ngram_hash *hash, const int32_t tokens[MAX_NGRAM_SIZE], int rows[MAX_NGRAM_HEADS]);
