#include "api/chat/image_parts.h"

#include "api/codec/fields.h"
#include "base/base64.h"
#include "base/json.h"
#include "base/text.h"

#include <string.h>
#include <strings.h>

#define FETCHES_NOTHING "this server fetches no image from an address or by an id: send the file inline, as "
#define DATA_SCHEME "data:"
#define BASE64_PARAMETER ";base64"
#define ANY_FORMAT IMAGE_FORMATS /* the file's first bytes decide */

/* clang-format off */
static const struct {
    const char *name;
    enum image_format format;
} media_types[] = {
    {"image/png", IMAGE_PNG}, {"image/jpeg", IMAGE_JPEG}, {"image/jpg", IMAGE_JPEG},
    /* Pillow gives these to an animated PNG file and to many phones' photos. */
    {"image/apng", IMAGE_PNG}, {"image/mpo", IMAGE_JPEG},
    /* Qwen's own examples send "image". */
    {"image", ANY_FORMAT}, {"image/*", ANY_FORMAT}, {"application/octet-stream", ANY_FORMAT}, {"", ANY_FORMAT},
};
/* clang-format on */

/* `type` ends at its parameters or at a comma, if it has either. */
static bool find_format(const char *type, enum image_format *out, struct error *err)
{
    size_t size = strcspn(type, ";, ");
    for (size_t i = 0; i < COUNT_OF(media_types); i++)
        if (strlen(media_types[i].name) == size && strncasecmp(type, media_types[i].name, size) == 0) {
            *out = media_types[i].format;
            return true;
        }
    return fail(err, ERROR_USER,
                "the media type \"%.*s\" is not supported: send a PNG or JPEG file, as image/png or image/jpeg",
                (int)MIN(size, 100), type);
}

/* Names the two usual mistakes, which base64_decode would only call invalid. */
static bool check_base64_start(const char *base64, struct error *err)
{
    if (text_starts_with(base64, "b'"))
        return fail(err, ERROR_USER, "the base64 text begins with b', as Python prints bytes: call .decode() on them");
    return !text_starts_with(base64, DATA_SCHEME) ||
           fail(err, ERROR_USER,
                "the base64 text begins with \"" DATA_SCHEME "\": give only what follows that URL's comma");
}

static bool decode(const char *media_type, const char *base64, struct arena *arena, struct image_file *out,
                   struct error *err)
{
    return find_format(media_type, &out->format, err) && check_base64_start(base64, err) &&
           base64_decode(base64, strlen(base64), arena, &out->bytes, &out->size, err) &&
           (out->format != ANY_FORMAT || image_format_detect(out, err));
}

/* OpenAI's image_url. */

/* clang-format off */
static const struct known_field url_part_fields[] = {
    {"type"}, {"image_url"}, {"detail"},
    /* These are hints for caches. */
    {"cache_control"}, {"prompt_cache_breakpoint"}, {"uuid"},
    {0},
};
/* LiteLLM's `format` is the media type of an address, and a data URL has its own. */
static const struct known_field url_fields[] = {{"url"}, {"detail"}, {"format"}, {0}};
/* clang-format on */

static bool check_detail(const json_t *object, struct error *err)
{
    static const char *const details[] = {"auto", "high", "original", NULL};
    if (text_equal(json_string_value(json_member(object, "detail")), "low"))
        return fail(err, ERROR_USER,
                    "detail \"low\" is not supported, because the model's processor chooses an image's size: leave it "
                    "out, and send a smaller image if you want fewer tokens");
    return field_word(object, "detail", details, &(int){0}, err);
}

static bool read_data_url(const char *url, struct arena *arena, struct image_file *out, struct error *err)
{
    if (strncasecmp(url, DATA_SCHEME, strlen(DATA_SCHEME)) != 0)
        return fail(err, ERROR_USER, FETCHES_NOTHING "a URL of the form data:image/png;base64,... or with image/jpeg");
    const char *media_type = url + strlen(DATA_SCHEME), *comma = strchr(media_type, ',');
    size_t size = strlen(BASE64_PARAMETER);
    if (!comma || (size_t)(comma - media_type) < size || strncasecmp(comma - size, BASE64_PARAMETER, size) != 0)
        return fail(err, ERROR_USER, "a data URL must have \"" BASE64_PARAMETER ",\" after its media type");
    return decode(media_type, comma + 1, arena, out, err);
}

/* Some clients give the URL in the place of the object that holds it. */
static bool read_image_url(const json_t *part, struct arena *arena, struct image_file *out, struct error *err)
{
    const json_t *image = json_member(part, "image_url");
    const char *url;
    if (!fields_refuse_unknown(part, url_part_fields, NULL, err) || !check_detail(part, err) ||
        !field_require(part, "image_url", err))
        return false;
    if (!json_is_object(image))
        return field_text(part, "image_url", &url, err) && read_data_url(url, arena, out, err);
    return (fields_refuse_unknown(image, url_fields, NULL, err) && check_detail(image, err) &&
            field_require(image, "url", err) && field_text(image, "url", &url, err) &&
            read_data_url(url, arena, out, err)) ||
           fail_within(err, "image_url");
}

const struct image_part_form openai_image_part = {"image_url", read_image_url};

/* Anthropic's image block. */

static const struct known_field block_fields[] = {{"type"}, {"source"}, {"cache_control"}, {"transformations"}, {0}};
static const struct known_field transformation_fields[] = {{"oversized_image", "\"downsize\""}, {0}};

static bool read_source(const json_t *source, struct arena *arena, struct image_file *out, struct error *err)
{
    static const char *const types[] = {"base64", NULL};
    const char *type = json_string_value(json_member(source, "type")), *media_type = "", *data;
    if (text_equal(type, "url") || text_equal(type, "file"))
        return fail(err, ERROR_USER,
                    FETCHES_NOTHING "{\"type\": \"base64\", \"media_type\": \"image/png\", \"data\": ...} or with "
                                    "image/jpeg");
    return field_require(source, "type", err) && field_word(source, "type", types, &(int){0}, err) &&
           field_text(source, "media_type", &media_type, err) && field_require(source, "data", err) &&
           field_text(source, "data", &data, err) && decode(media_type, data, arena, out, err);
}

static bool read_image_block(const json_t *block, struct arena *arena, struct image_file *out, struct error *err)
{
    json_t *source, *transformations = NULL;
    return fields_refuse_unknown(block, block_fields, NULL, err) &&
           field_object(block, "transformations", &transformations, err) &&
           (fields_refuse_unknown(transformations, transformation_fields, NULL, err) ||
            fail_within(err, "transformations")) &&
           field_require(block, "source", err) && field_object(block, "source", &source, err) &&
           (read_source(source, arena, out, err) || fail_within(err, "source"));
}

const struct image_part_form anthropic_image_part = {"image", read_image_block};
