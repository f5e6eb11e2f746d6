/* Finds the roles in whose messages a template shows an image. */
#include "text/chat/probe.h"

/* `message` is the one that gets the image, counting from 1. */
static enum image_support find_support(struct probe *probe, const char *letters, int message)
{
    const char *text = probe_render(probe, letters, (struct probe_options){.image_in = message});
    struct buffer tokens = {0};
    if (!*text)
        return IMAGES_REFUSED;
    probe_check(probe, chat_format_encode(probe->format, text, &tokens, probe->err));
    int count = 0;
    for (size_t i = 0; i < tokens.size / sizeof(int32_t); i++)
        count += ((const int32_t *)tokens.data)[i] == probe->format->image_token;
    buffer_free(&tokens);
    return count == 0 ? IMAGES_LEFT_OUT : count == 1 ? IMAGES_SHOWN : IMAGES_REPEATED;
}

/* Only a control token can be a placeholder, because a client's text could become any other. */
void probe_images(struct probe *probe)
{
    struct template_traits *traits = &probe->template->traits;
    int32_t token = probe->format->image_token;
    if (token < 0 || !tokenizer_token_text(probe->format->tokenizer, token).is_control)
        return;
    traits->images.system = find_support(probe, "su", 1);
    traits->images.user = find_support(probe, "u", 1);
    traits->images.assistant = find_support(probe, "uaU", 2);
    traits->images.tool = find_support(probe, traits->calls == CALLS_AS_TEXT ? "uat" : "u1t", 3);
}
