#include "api/chat/content_reader.h"

#include "api/codec/fields.h"
#include "base/json.h"
#include "base/text.h"

static bool add_text(struct content_builder *text, const char *separator, const json_t *value, const char *key,
                     struct error *err)
{
    return json_is_string(value) ? content_builder_add(text, separator, value, err)
                                 : fail(err, ERROR_USER, "%s must be a string", key);
}

bool content_reader_add_text(struct content_builder *text, const json_t *value, const char *key, struct error *err)
{
    return add_text(text, "\n", value, key, err);
}

static const char *image_type(const struct content_reader *reader)
{
    return reader->image_form ? reader->image_form->type : NULL;
}

struct part_list content_reader_open_list(const struct content_reader *reader, const json_t *parts, const char *owner)
{
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (text_equal(json_string_value(json_member(json_array_get(parts, i), "type")), image_type(reader)))
            return (struct part_list){parts, owner, ""};
    return (struct part_list){parts, owner, "\n"};
}

bool content_reader_add_part(struct content_reader *reader, const struct part_list *list, size_t index,
                             struct error *err)
{
    enum { TEXT, IMAGE };
    const char *const types[] = {[TEXT] = "text", [IMAGE] = image_type(reader), NULL};
    const char *separator = index > 0 ? list->separator : "\n";
    const json_t *part = json_array_get(list->parts, index);
    int type;
    if (!field_require(part, "type", err) || !field_word(part, "type", types, &type, err))
        return false;
    if (type == TEXT)
        return add_text(&reader->content, separator, json_member(part, "text"), "text", err);
    char name[PART_NAME_SIZE];
    text_format(name, sizeof name, "%s: content[%zu]", list->owner, index);
    struct chat_image image = {.name = arena_copy_text(reader->arena, name, err)};
    int count = (int)(reader->images->size / sizeof image);
    return image.name && reader->image_form->read(part, reader->arena, &image.file, err) &&
           buffer_append(reader->images, &image, sizeof image, err) &&
           content_builder_add_image(&reader->content, separator, (struct content_image){name, count}, err);
}

bool content_reader_add(struct content_reader *reader, const json_t *object, const char *name, const char *key,
                        struct error *err)
{
    const json_t *content = json_member(object, key);
    if (json_is_string(content))
        return content_reader_add_text(&reader->content, content, key, err);
    struct part_list list = content_reader_open_list(reader, content, name);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!content_reader_add_part(reader, &list, i, err))
            return fail_within(err, "%s[%zu]", key, i);
    return !content || json_is_array(content) || fail(err, ERROR_USER, "%s must be a string or a list of parts", key);
}

bool content_reader_refuse_image_list(const json_t *message, struct error *err)
{
    return json_array_size(json_member(message, "images")) == 0 ||
           fail(err, ERROR_USER, "images is not supported by this server: make each image a part of the content");
}
