#include "model/files/detokenizer.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/json_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define SENTENCEPIECE_SPACE 0x2581

struct token_bytes {
    size_t start, size; /* a range of the detokenizer's `bytes` */
};

struct detokenizer {
    struct buffer bytes;
    int vocab_size;
    struct token_bytes tokens[];
};

/* What the chain of decoders in tokenizer.json does to a token's name in the vocabulary. */
struct decoding {
    bool byte_level, byte_fallback, marks_spaces;
};

static bool read_decoder(const json_t *decoder, struct decoding *decoding, struct error *err)
{
    const char *type = json_string_value(json_object_get(decoder, "type"));
    const char *pattern = json_string_value(json_object_get(json_object_get(decoder, "pattern"), "String"));
    if (text_equal(type, "ByteLevel"))
        decoding->byte_level = true;
    else if (text_equal(type, "ByteFallback"))
        decoding->byte_fallback = true;
    else if (text_equal(type, "Metaspace") || (text_equal(type, "Replace") && text_equal(pattern, "\xe2\x96\x81")))
        decoding->marks_spaces = true;
    /* Strip acts only on the start of a whole text, and a sample continues its prompt. */
    else if (!text_equal(type, "Fuse") && !text_equal(type, "Strip"))
        return fail(err, ERROR_USER, "tokenizer.json: the decoder %s is not supported", type ? type : "without a type");
    return true;
}

static bool read_decoding(const json_t *decoder, struct decoding *decoding, struct error *err)
{
    const json_t *chain = json_object_get(decoder, "decoders"), *link;
    size_t index;
    json_array_foreach (chain, index, link)
        if (!read_decoder(link, decoding, err))
            return false;
    return chain || read_decoder(decoder, decoding, err);
}

/* Byte-level names show printable bytes as themselves, and the 68 others, in order, from U+0100 on. Returns -1 for a
 * character that stands for no byte. */
static int byte_shown_as(uint32_t code_point)
{
    if (code_point < 0x100)
        return (int)code_point;
    uint32_t index = code_point - 0x100;
    return index < 33 ? (int)index : index < 67 ? (int)index - 33 + 0x7f : index == 67 ? 0xad : -1;
}

static bool append_token_bytes(struct buffer *bytes, const char *name, const struct decoding *decoding,
                               struct error *err)
{
    if (decoding->byte_fallback && strlen(name) == 6 && text_starts_with(name, "<0x") &&
        isxdigit((unsigned char)name[3]) && isxdigit((unsigned char)name[4]) && name[5] == '>')
        return buffer_append(bytes, &(uint8_t){(uint8_t)strtol(name + 3, NULL, 16)}, 1, err);
    uint32_t code_point;
    for (int length; (length = text_read_utf8(name, &code_point)) > 0; name += length) {
        int byte = decoding->byte_level                                          ? byte_shown_as(code_point)
                   : decoding->marks_spaces && code_point == SENTENCEPIECE_SPACE ? ' '
                                                                                 : -1;
        if (!(byte >= 0 ? buffer_append(bytes, &(uint8_t){(uint8_t)byte}, 1, err)
                        : buffer_append(bytes, name, (size_t)length, err)))
            return false;
    }
    return true;
}

static bool add_token(struct detokenizer *detokenizer, json_int_t id, const char *name, const struct decoding *decoding,
                      struct error *err)
{
    if (!name || id < 0 || id >= detokenizer->vocab_size)
        return true; /* the model cannot produce it */
    size_t start = detokenizer->bytes.size;
    bool ok = append_token_bytes(&detokenizer->bytes, name, decoding, err);
    detokenizer->tokens[id] = (struct token_bytes){start, detokenizer->bytes.size - start};
    return ok;
}

static bool read_tokens(struct detokenizer *detokenizer, const json_t *json, struct error *err)
{
    struct decoding decoding = {0};
    json_t *vocabulary = json_object_get(json_object_get(json, "model"), "vocab"), *item;
    bool ok = read_decoding(json_object_get(json, "decoder"), &decoding, err) &&
              (json_object_size(vocabulary) + json_array_size(vocabulary) > 0 ||
               fail(err, ERROR_USER, "tokenizer.json has no vocabulary"));
    const char *name;
    size_t index;
    json_object_foreach (vocabulary, name, item) /* BPE: name to id */
        ok = ok && add_token(detokenizer, json_integer_value(item), name, &decoding, err);
    json_array_foreach (vocabulary, index, item) /* Unigram: [name, score] in order */
        ok =
            ok && add_token(detokenizer, (json_int_t)index, json_string_value(json_array_get(item, 0)), &decoding, err);
    json_array_foreach (json_object_get(json, "added_tokens"), index, item)
        ok = ok && add_token(detokenizer, json_integer_value(json_object_get(item, "id")),
                             json_string_value(json_object_get(item, "content")), &(struct decoding){0}, err);
    return ok;
}

struct detokenizer *detokenizer_load(const char *directory, int vocab_size, struct error *err)
{
    json_t *json = json_file_read(directory, "tokenizer.json", err);
    if (!json)
        return NULL;
    struct detokenizer *detokenizer =
        memory_new(1, sizeof *detokenizer + (size_t)vocab_size * sizeof(struct token_bytes), err);
    if (detokenizer)
        detokenizer->vocab_size = vocab_size;
    bool ok = detokenizer && read_tokens(detokenizer, json, err);
    json_decref(json);
    if (ok)
        return detokenizer;
    detokenizer_destroy(detokenizer);
    return NULL;
}

void detokenizer_destroy(struct detokenizer *detokenizer)
{
    if (detokenizer)
        buffer_free(&detokenizer->bytes);
    free(detokenizer);
}

/* Returns whether the tokens' text ends with `wanted` when the last token is cut to `kept` bytes. */
static bool ends_with(const struct detokenizer *detokenizer, const int32_t *tokens, int count, size_t kept,
                      const char *wanted)
{
    size_t missing = strlen(wanted);
    for (int i = count - 1; i >= 0 && missing > 0; i--) {
        const struct token_bytes *token = &detokenizer->tokens[tokens[i]];
        size_t size = i == count - 1 ? kept : token->size, overlap = MIN(size, missing);
        missing -= overlap;
        if (overlap > 0 &&
            memcmp(detokenizer->bytes.data + token->start + size - overlap, wanted + missing, overlap) != 0)
            return false;
    }
    return missing == 0;
}

bool detokenizer_completes(const struct detokenizer *detokenizer, const int32_t *tokens, int count, const char *wanted)
{
    for (size_t kept = detokenizer->tokens[tokens[count - 1]].size; kept > 0; kept--)
        if (ends_with(detokenizer, tokens, count, kept, wanted))
            return true;
    return false;
}
