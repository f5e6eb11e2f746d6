/* The bytes of each token, from tokenizer.json. The server needs them only to find stop strings. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct detokenizer;

/* Knows byte-level tokenizers (Llama 3, Qwen, SmolLM) and SentencePiece-style ones (Llama 2). */
struct detokenizer *detokenizer_load(const char *directory, int vocab_size, struct error *err);
void detokenizer_destroy(struct detokenizer *detokenizer);

/* Whether the tokens' text holds `wanted` at a place that ends within the last token. */
bool detokenizer_completes(const struct detokenizer *detokenizer, const int32_t *tokens, int count, const char *wanted);
