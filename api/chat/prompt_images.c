#include "api/chat/prompt_images.h"

bool prompt_images_read(const struct chat_request *request, const struct model_config *config, struct arena *arena,
                        struct prompt_images *out, struct error *err)
{
    const struct chat_image *given = (const struct chat_image *)request->images.data;
    *out = (struct prompt_images){{config, arena}, .count = request->images.size / sizeof *given};
    bool ok = (out->each = arena_new(arena, out->count, sizeof(struct image *), err)) != NULL;
    for (size_t i = 0; ok && i < out->count; i++) {
        out->each[i] = input_read_image(&out->reader, given[i].file, err);
        ok = out->each[i] || fail_within(err, "%s", given[i].name);
        out->added_tokens += ok ? (size_t)token_grid_count(out->each[i]->grid) - 1 : 0;
    }
    input_reader_free(&out->reader);
    return ok;
}

size_t prompt_images_length(const struct prompt_images *images, const struct chat_prompt *prompt)
{
    return prompt->tokens.size / sizeof(int32_t) + images->added_tokens;
}

bool prompt_images_join(const struct prompt_images *images, const struct chat_prompt *prompt, struct model_input *out,
                        struct error *err)
{
    const int32_t *tokens = (const int32_t *)prompt->tokens.data;
    const int *order = (const int *)prompt->images.data;
    size_t count = prompt->images.size / sizeof *order, start = 0;
    struct input_chunk *chunks = arena_new(images->reader.arena, 2 * count + 1, sizeof *chunks, err);
    if (!chunks)
        return false;
    for (size_t i = 0; i < count; i++) {
        size_t placeholder = start;
        while (tokens[placeholder] != images->reader.config->vision.image_token)
            placeholder++;
        chunks[2 * i] = (struct input_chunk){tokens + start, placeholder - start};
        chunks[2 * i + 1].image = images->each[order[i]];
        start = placeholder + 1;
    }
    chunks[2 * count] = (struct input_chunk){tokens + start, prompt->tokens.size / sizeof *tokens - start};
    return input_join(&images->reader, chunks, 2 * count + 1, out, err);
}
