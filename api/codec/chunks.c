#include "api/codec/chunks.h"

#include "api/codec/fields.h"
#include "base/base64.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>

#define KINDS "a chunk holds tokens or an image"

/* A chunk, and what it may point at. */
struct converted_chunk {
    Wire__Chunk chunk;
    union {
        Wire__Text text;
        Wire__Image image;
    };
};

static bool refuse_audio(struct error *err)
{
    return fail(err, ERROR_USER, "audio (a DmelChunk) is not supported: " KINDS);
}

static bool refuse_pointer(struct error *err)
{
    return fail(err, ERROR_USER,
                "an image asset pointer is not supported, since the server fetches nothing: send the image's bytes in "
                "an ImageChunk");
}

static bool refuse_dimensions(struct error *err)
{
    return fail(err, ERROR_USER, "override_dimensions is not supported: resize the image before sending it");
}

static bool refuse_unknown(struct error *err)
{
    return fail(err, ERROR_USER, "it is of no known kind: " KINDS);
}

/* `position` counts the tokens of text so far. */
static bool convert_text(const json_t *list, struct arena *arena, size_t *position, Wire__Text *out, struct error *err)
{
    if (!json_is_array(list))
        return fail(err, ERROR_USER, "tokens must be a list of token ids");
    int32_t *tokens = arena_new(arena, json_array_size(list), sizeof *tokens, err);
    wire__text__init(out);
    out->tokens = (ProtobufCBinaryData){json_array_size(list) * sizeof *tokens, (uint8_t *)tokens};
    for (size_t i = 0; tokens && i < json_array_size(list); i++, ++*position) {
        const json_t *token = json_array_get(list, i);
        if (!json_is_integer(token) || json_integer_value(token) < INT32_MIN || json_integer_value(token) > INT32_MAX)
            return fail(err, ERROR_USER, "the token at position %zu is outside the vocabulary", *position);
        tokens[i] = (int32_t)json_integer_value(token);
    }
    return tokens != NULL;
}

static bool convert_image(const json_t *json, struct arena *arena, Wire__Image *out, struct error *err)
{
    const char *data = NULL;
    wire__image__init(out);
    if (json_member(json, "expected_tokens"))
        out->expectation_case = WIRE__IMAGE__EXPECTATION_EXPECTED_TOKENS;
    if (json_member(json, "override_dimensions"))
        return refuse_dimensions(err);
    return field_require(json, "data", err) && field_text(json, "data", &data, err) &&
           field_require(json, "format", err) && field_text(json, "format", (const char **)&out->format, err) &&
           field_int(json, "expected_tokens", INT32_MIN, INT32_MAX, &out->expected_tokens, err) &&
           (base64_decode(data, strlen(data), arena, (const uint8_t **)&out->data.data, &out->data.len, err) ||
            fail_within(err, "data"));
}

/* A chunk need not say its type, since each has a field of its own. */
static bool is_of_type(const json_t *json, const char *type, const char *field)
{
    const char *given = json_string_value(json_member(json, "type"));
    return given ? text_equal(given, type) : json_member(json, field) != NULL;
}

static bool convert_chunk(const json_t *json, struct arena *arena, size_t *position, struct converted_chunk *out,
                          struct error *err)
{
    Wire__Chunk *chunk = &out->chunk;
    wire__chunk__init(chunk);
    if (is_of_type(json, "encoded_text", "tokens"))
        return convert_text(json_member(json, "tokens"), arena, position, chunk->text = &out->text, err);
    if (is_of_type(json, "image", "data"))
        return convert_image(json, arena, chunk->image = &out->image, err);
    if (is_of_type(json, "image_asset_pointer", "location"))
        return refuse_pointer(err);
    if (is_of_type(json, "dmel", "dmel"))
        return refuse_audio(err);
    const char *type = json_string_value(json_member(json, "type"));
    return type ? fail(err, ERROR_USER, "its type, %.40s, is not supported: " KINDS, type) : refuse_unknown(err);
}

bool chunks_from_json(const json_t *input, struct arena *arena, Wire__Chunk ***chunks, size_t *count, struct error *err)
{
    const json_t *list = json_member(input, "chunks");
    if (!(*chunks = (Wire__Chunk **)arena_new(arena, json_array_size(list), sizeof(Wire__Chunk *), err)))
        return false;
    size_t position = 0;
    for (*count = 0; *count < json_array_size(list); ++*count) {
        struct converted_chunk *converted = arena_new(arena, 1, sizeof *converted, err);
        if (!converted || !convert_chunk(json_array_get(list, *count), arena, &position, converted, err))
            return fail_within(err, "chunk %zu", *count);
        (*chunks)[*count] = &converted->chunk;
    }
    return true;
}

static bool check_expected_tokens(const Wire__Image *wire, const struct image *image, struct error *err)
{
    return wire->expectation_case != WIRE__IMAGE__EXPECTATION_EXPECTED_TOKENS ||
           wire->expected_tokens == token_grid_count(image->grid) ||
           fail(err, ERROR_USER,
                "expected_tokens is %d, but the image takes %d tokens (%d across and %d down): count them with this "
                "model's own image processor",
                wire->expected_tokens, token_grid_count(image->grid), image->grid.columns, image->grid.rows);
}

static bool read_image(const Wire__Image *wire, struct input_reader *reader, struct input_chunk *out, struct error *err)
{
    struct image_file file = {.bytes = wire->data.data, .size = wire->data.len};
    if (wire->override_dimensions)
        return refuse_dimensions(err);
    return image_format_find(wire->format, &file.format, err) && (out->image = input_read_image(reader, file, err)) &&
           check_expected_tokens(wire, out->image, err);
}

/* The cast is safe: protobuf-c gives each bytes field an allocation of its own, so the data is aligned. */
static bool read_chunk(const Wire__Chunk *wire, struct input_reader *reader, struct input_chunk *out, struct error *err)
{
    if (wire->audio)
        return refuse_audio(err);
    if (wire->image_pointer)
        return refuse_pointer(err);
    if (!wire->text == !wire->image || (wire->text && wire->text->tokens.len % sizeof(int32_t) != 0))
        return refuse_unknown(err);
    if (wire->image)
        return read_image(wire->image, reader, out, err);
    *out = (struct input_chunk){(const int32_t *)wire->text->tokens.data, wire->text->tokens.len / sizeof(int32_t)};
    return true;
}

bool chunks_read(Wire__Chunk *const *chunks, size_t count, struct input_reader *reader, struct model_input *out,
                 struct error *err)
{
    struct input_chunk *read = memory_new(count, sizeof *read, err);
    bool ok = read != NULL;
    for (size_t i = 0; ok && i < count; i++)
        ok = read_chunk(chunks[i], reader, &read[i], err) || fail_within(err, "chunk %zu", i);
    ok = ok && input_join(reader, read, count, out, err);
    free(read);
    return ok;
}
