#include "text/chat/images.h"

#include "base/text.h"
#include "text/chat/content.h"

static enum image_support support_in(const struct template_traits *traits, const char *role)
{
    return text_equal(role, "user")        ? traits->images.user
           : text_equal(role, "assistant") ? traits->images.assistant
           : text_equal(role, "tool")      ? traits->images.tool
                                           : traits->images.system;
}

static bool check_role(const struct chat_template *template, const json_t *message, struct error *err)
{
    static const char *const faults[] = {
        [IMAGES_LEFT_OUT] = "leaves out", [IMAGES_REFUSED] = "refuses", [IMAGES_REPEATED] = "repeats"};
    const char *role = json_string_value(json_object_get(message, "role"));
    enum image_support support = support_in(&template->traits, role);
    return support == IMAGES_SHOWN ||
           fail(err, ERROR_USER, "%s: the model's chat template %s an image in a message with the role \"%s\"%s",
                content_first_image(json_object_get(message, "content")).name, faults[support], role,
                template->traits.images.user == IMAGES_SHOWN ? ": put it in a message of the user" : "");
}

bool images_list(const struct chat_template *template, const json_t *messages, struct buffer *order, struct error *err)
{
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i), *content = json_object_get(message, "content");
        if (content_has_images(content) && !check_role(template, message, err))
            return false;
        for (size_t j = 0; j < json_array_size(content); j++) {
            struct content_image image = content_image_of(json_array_get(content, j));
            if (image.name && !buffer_append(order, &image.index, sizeof image.index, err))
                return false;
        }
    }
    return true;
}

bool images_check_placeholders(const struct chat_format *format, const struct chat_prompt *prompt, struct error *err)
{
    const int32_t *tokens = (const int32_t *)prompt->tokens.data;
    size_t images = prompt->images.size / sizeof(int), placeholders = 0;
    for (size_t i = 0; images > 0 && i < prompt->tokens.size / sizeof *tokens; i++)
        placeholders += tokens[i] == format->image_token;
    return placeholders == images ||
           fail(err, ERROR_USER, "the model's chat template %s: the messages have %zu, and it writes %zu",
                placeholders < images ? "leaves out an image" : "repeats an image", images, placeholders);
}
