/* Maps tokens to their bytes, as tokenizer.json defines them. The server needs this only to find stop strings. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct detokenizer;

/* Reads the directory's tokenizer.json, or returns NULL. Byte-level tokenizers (Llama 3, Qwen, SmolLM) and
 * SentencePiece-style ones (Llama 2) are supported. */
struct detokenizer *detokenizer_load(const char *directory, int vocab_size, struct error *err);
void detokenizer_destroy(struct detokenizer *detokenizer);

/* Returns whether the tokens' text contains an occurrence of `wanted` that ends within the last token. */
bool detokenizer_completes(const struct detokenizer *detokenizer, const int32_t *tokens, int count, const char *wanted);
