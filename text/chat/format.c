#include "text/chat/format.h"

#include "text/chat/probe.h"

#include <stdlib.h>
#include <string.h>

bool chat_template_render(const struct chat_template *template, const json_t *client, const json_t *settings,
                          bool adds_generation_prompt, struct marked_text *out, struct error *err)
{
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", NULL};
    static const char *const none_unless_given[] = {"tools", "documents"};
    json_t *own = json_deep_copy(template->special_tokens), *further = json_deep_copy(settings);
    bool ok = own && (!settings || json_object_update(own, further) == 0) &&
              json_object_set_new(own, "add_generation_prompt", json_boolean(adds_generation_prompt)) == 0;
    for (size_t i = 0; i < COUNT_OF(none_unless_given); i++)
        ok = ok && (json_object_get(client, none_unless_given[i]) ||
                    json_object_set_new(own, none_unless_given[i], json_null()) == 0);
    ok = chat_check_memory(ok, err) &&
         template_render(template->jinja, &(struct template_variables){own, client, roles}, out, err);
    json_decref(own);
    json_decref(further);
    return ok;
}

bool chat_format_append_json(const struct chat_format *format, const json_t *value, struct buffer *out,
                             struct error *err)
{
    struct marked_text text = {0};
    json_t *variables = json_pack("{sO}", "value", value);
    bool ok = chat_check_memory(variables, err) &&
              template_render(format->to_json, &(struct template_variables){variables}, &text, err) &&
              buffer_append(out, text.bytes.data, text.bytes.size, err);
    json_decref(variables);
    marked_text_free(&text);
    return ok;
}

bool chat_format_encode(const struct chat_format *format, const char *text, struct buffer *tokens, struct error *err)
{
    struct marked_text plain = {0};
    bool ok = buffer_append(&plain.bytes, text, strlen(text), err) &&
              tokenizer_encode(format->tokenizer, &plain, tokens, err);
    marked_text_free(&plain);
    return ok;
}

static bool load_template(struct chat_format *format, enum template_use use, struct error *err)
{
    const struct template_source *source = &format->files.sources[use];
    struct chat_template *template = &format->templates[use];
    if (!source->file)
        return true;
    template->source = (const char *)source->text.data;
    template->special_tokens = format->files.special_tokens;
    template->jinja = template_parse(template->source, source->text.size, err);
    return (template->jinja && probe_template(format, template, err)) ||
           fail_within(err, "the chat template in %s", source->file);
}

struct chat_format *chat_format_load(const char *directory, const struct tokenizer *tokenizer, int32_t image_token,
                                     struct error *err)
{
    static const char to_json[] = "{{ value | tojson }}";
    struct chat_format *format = memory_new(1, sizeof *format, err);
    if (!format)
        return NULL;
    format->tokenizer = tokenizer;
    format->image_token = image_token;
    format->to_json = template_parse(to_json, strlen(to_json), err);
    if (format->to_json && chat_files_read(directory, &format->files, err) &&
        load_template(format, TEMPLATE_DEFAULT, err) && load_template(format, TEMPLATE_TOOL_USE, err))
        return format;
    chat_format_destroy(format);
    return NULL;
}

void chat_format_destroy(struct chat_format *format)
{
    if (!format)
        return;
    for (enum template_use use = 0; use < TEMPLATE_USES; use++) {
        struct chat_template *template = &format->templates[use];
        template_destroy(template->jinja);
        json_decref(template->reasoning.on);
        json_decref(template->reasoning.off);
        json_decref(template->reasoning.levels);
        buffer_free(&template->closing_tokens);
    }
    template_destroy(format->to_json);
    chat_files_free(&format->files);
    buffer_free(&format->end_tokens);
    arena_free(&format->arena);
    free(format);
}

struct token_ids chat_format_end_tokens(const struct chat_format *format)
{
    return (struct token_ids){(const int32_t *)format->end_tokens.data,
                              (int)(format->end_tokens.size / sizeof(int32_t))};
}
