#include "model/ngram_hash.h"

#include "base/memory.h"
#include "base/random.h"
#include "model/json_file.h"

#define MAX_NGRAM_WIDTH (1 << 14)
#define MAX_PARTS 4096
#define MAX_ROW_MULTIPLE (1 << 16)

/* Primes below 2^31 are less than 300 apart, so this has room for those of all tables' heads, and for rounding up. */
#define MAX_EXTRA_ROWS (300 * MAX_NGRAM_TABLES * MAX_NGRAM_HEADS + MAX_ROW_MULTIPLE + MAX_PARTS)

/* The multipliers are the outputs of a SplitMix64 generator, whose seed advances by SEED_STEP with each table. */
#define SPLITMIX_INCREMENT 0x9e3779b97f4a7c15
#define SEED_STEP 10007

static bool read_integer(const json_t *value, const char *key, int fallback, int minimum, int maximum, int *out,
                         struct error *err)
{
    json_int_t number = value ? json_integer_value(value) : fallback;
    if ((value && !json_is_integer(value)) || number < minimum || number > maximum)
        return fail(err, ERROR_USER, "%s must be a whole number from %d to %d", key, minimum, maximum);
    *out = (int)number;
    return true;
}

bool ngram_settings_read(const json_t *json, int hidden_size, int vocab_size, struct ngram_settings *out,
                         struct error *err)
{
    const char *base = "ngram_vocab_size_base";
    const json_t *end = json_member(json, "eos_token_id");
    if (!read_integer(json_member(json, "ngram_size"), "ngram_size", 3, 2, MAX_NGRAM_SIZE, &out->size, err) ||
        !json_read_bounded(json, "heads_per_ngram", 8, MAX_NGRAM_HEADS / (out->size - 1), &out->heads_per_ngram, err) ||
        !json_read_bounded(json, "ple_embed_dim", hidden_size, MAX_NGRAM_WIDTH, &out->width, err) ||
        !read_integer(json_member(json, base), base, 20000000, 1, INT32_MAX / ngram_heads(out) - MAX_EXTRA_ROWS,
                      &out->min_head_rows, err) ||
        !read_integer(json_member(json, "seed"), "seed", 1234, INT32_MIN, INT32_MAX, &out->seed, err) ||
        !read_integer(json_is_array(end) ? json_array_get(end, 0) : end, "with ple_layer_ids, eos_token_id", -1, 0,
                      vocab_size - 1, &out->end_token, err) ||
        !json_read_bounded(json, "make_ngram_vocab_size_divisible_by", 128, MAX_ROW_MULTIPLE, &out->row_multiple,
                           err) ||
        !json_read_bounded(json, "split_ngram_parts", 512, MAX_PARTS, &out->parts, err))
        return false;
    return out->width % ngram_heads(out) == 0 ||
           fail(err, ERROR_USER, "ple_embed_dim (%d) is not a multiple of the number of n-gram heads (%d)", out->width,
                ngram_heads(out));
}

static bool is_prime(int number)
{
    for (int divisor = 2; divisor <= number / divisor; divisor++)
        if (number % divisor == 0)
            return false;
    return number >= 2;
}

struct ngram_hash ngram_hash_make(const struct ngram_settings *settings, int vocab_size, int table)
{
    struct ngram_hash hash = {*settings};
    /* A multiplier is odd, and so small that its product with any token fits in 63 bits. */
    uint64_t state = (uint64_t)settings->seed + (uint64_t)table * SEED_STEP + SPLITMIX_INCREMENT;
    uint64_t half_bound = (uint64_t)(INT64_MAX / vocab_size / 2);
    for (int i = 0; i < settings->size; i++)
        hash.multipliers[i] = (int64_t)(2 * (random_mix(state += SPLITMIX_INCREMENT) % half_bound) + 1);

    int heads = ngram_heads(settings), prime = settings->min_head_rows - 1;
    for (int head = -table * heads; head < heads; head++) {
        do
            prime++;
        while (!is_prime(prime));
        if (head < 0)
            continue; /* it belongs to an earlier table */
        hash.head_rows[head] = prime;
        hash.first_rows[head] = hash.rows;
        hash.rows += prime;
    }
    hash.rows = ROUND_UP(hash.rows, settings->row_multiple);
    hash.part_rows = CEIL_DIV(hash.rows, settings->parts);
    return hash;
}

void ngram_hash_rows(const struct ngram_hash *hash, const int32_t tokens[MAX_NGRAM_SIZE], int rows[MAX_NGRAM_HEADS])
{
    const struct ngram_settings *settings = &hash->settings;
    int64_t mixed = tokens[0] * hash->multipliers[0];
    bool ended = false;
    for (int back = 1, head = 0; back < settings->size; back++) {
        ended = ended || tokens[back] < 0 || tokens[back] == settings->end_token;
        mixed ^= (ended ? settings->end_token : tokens[back]) * hash->multipliers[back];
        for (; head < back * settings->heads_per_ngram; head++)
            rows[head] = (int)(hash->first_rows[head] + mixed % hash->head_rows[head]);
    }
}
