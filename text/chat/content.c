#include "text/chat/content.h"

#include <string.h>

struct content_image content_image_of(const json_t *part)
{
    return (struct content_image){json_string_value(json_object_get(part, "image")),
                                  (int)json_integer_value(json_object_get(part, "index"))};
}

struct content_image content_first_image(const json_t *content)
{
    struct content_image first = content_image_of(json_array_get(content, 0));
    return first.name ? first : content_image_of(json_array_get(content, 1));
}

static json_t *take_text(struct buffer *text)
{
    json_t *string = json_stringn_nocheck(text->size > 0 ? (const char *)text->data : "", text->size);
    text->size = 0;
    return string;
}

/* Makes a part of the text so far. Returns false if memory runs out. */
static bool end_text(struct content_builder *builder)
{
    return builder->text.size == 0 || json_array_append_new(builder->parts, json_pack("{ss so}", "type", "text", "text",
                                                                                      take_text(&builder->text))) == 0;
}

static bool separate(struct content_builder *builder, const char *separator, struct error *err)
{
    return content_builder_is_empty(builder) || buffer_append(&builder->text, separator, strlen(separator), err);
}

static bool add_string(struct content_builder *builder, const json_t *string, struct error *err)
{
    return buffer_append(&builder->text, json_string_value(string), json_string_length(string), err);
}

bool content_builder_add_image(struct content_builder *builder, const char *separator, struct content_image image,
                               struct error *err)
{
    if (!separate(builder, separator, err))
        return false;
    builder->parts = builder->parts ? builder->parts : json_array();
    return (end_text(builder) &&
            json_array_append_new(builder->parts, json_pack("{ss ss si}", "type", "image", "image", image.name, "index",
                                                            image.index)) == 0) ||
           fail(err, ERROR_SERVER, "out of memory: cannot add an image to a message");
}

bool content_builder_add(struct content_builder *builder, const char *separator, const json_t *content,
                         struct error *err)
{
    if (content_is_empty(content))
        return true;
    if (!content_has_images(content))
        return separate(builder, separator, err) && add_string(builder, content, err);
    bool ok = separate(builder, separator, err);
    for (size_t i = 0; ok && i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        struct content_image image = content_image_of(part);
        ok = image.name ? content_builder_add_image(builder, "", image, err)
                        : add_string(builder, json_object_get(part, "text"), err);
    }
    return ok;
}

json_t *content_builder_take(struct content_builder *builder)
{
    json_t *content = !builder->parts     ? take_text(&builder->text)
                      : end_text(builder) ? json_incref(builder->parts)
                                          : NULL;
    content_builder_free(builder);
    return content;
}

void content_builder_free(struct content_builder *builder)
{
    json_decref(builder->parts);
    buffer_free(&builder->text);
    *builder = (struct content_builder){0};
}
