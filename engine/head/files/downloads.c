#include "engine/head/files/downloads.h"

#include "base/tar.h"
#include "base/text.h"
#include "engine/head/groups/admission.h"

#include <stdlib.h>
#include <string.h>

/* Converts an adapter file to PEFT's safetensors, one LoRA factor at a time. */
struct weights_stream { /* NOLINT(clang-analyzer-optin.performance.Padding): the stream has to come first */
    struct stream stream;
    const struct model_config *model;
    struct adapter_reader reader;
    struct buffer header, floats;
    struct peft_factor factor;
};

static bool more_weights(struct stream *stream, struct buffer *out, struct error *err)
{
    struct weights_stream *weights = (struct weights_stream *)stream;
    struct peft_factor factor = weights->factor;
    size_t size = peft_factor_floats(&factor) * sizeof(float);
    weights->floats.size = 0;
    if (!buffer_append(out, weights->header.data, weights->header.size, err) ||
        !buffer_extend(&weights->floats, size, err) ||
        !adapter_reader_read(&weights->reader, weights->floats.data, size, err))
        return false;
    weights->header.size = 0;
    if (!peft_next_factor(weights->model, &weights->reader.header.lora, &weights->factor) &&
        !adapter_reader_verify(&weights->reader, err))
        return false;
    void *end = buffer_extend(out, size, err);
    if (end)
        peft_export_factor(&factor, (const float *)weights->floats.data, end);
    return end != NULL;
}

static void destroy_weights(struct stream *stream)
{
    struct weights_stream *weights = (struct weights_stream *)stream;
    adapter_reader_close(&weights->reader);
    buffer_free(&weights->header);
    buffer_free(&weights->floats);
    free(weights);
}

static struct group *group_of(struct engine *engine, const struct run_record *run, struct error *err)
{
    return admission_choose_group(
        engine, &(struct group_constraints){NULL, run->fingerprint, "the checkpoint", run->base_model}, err);
}

static struct stream *open_weights(struct engine *engine, const struct checkpoint_record *checkpoint,
                                   const struct run_record *run, struct error *err)
{
    struct group *group = group_of(engine, run, err);
    struct weights_stream *weights = group ? aligned_alloc(_Alignof(struct weights_stream), sizeof *weights) : NULL;
    if (group && !weights)
        error_set(err, ERROR_SERVER, "out of memory");
    if (!weights)
        return NULL;
    *weights = (struct weights_stream){{0, more_weights, destroy_weights}, &group->model->config};
    const struct adapter_header *header = &weights->reader.header;
    if (!transfer_open(group, checkpoint->file, &weights->reader, err) ||
        !peft_header(weights->model, &header->lora, &weights->header, err)) {
        destroy_weights(&weights->stream);
        return NULL;
    }
    peft_next_factor(weights->model, &header->lora, &weights->factor);
    weights->stream.size = weights->header.size + header->count * sizeof(float);
    return &weights->stream;
}

static struct stream *open_config(struct engine *engine, const struct run_record *run, struct error *err)
{
    const struct group *group = group_of(engine, run, err);
    char *text = group ? peft_config_text(&group->model->config, &run->lora, run->base_model, err) : NULL;
    struct stream *stream = text ? stream_of_text(text, err) : NULL;
    free(text);
    return stream;
}

struct stream *downloads_open(struct engine *engine, const struct checkpoint_record *checkpoint,
                              const struct run_record *run, const char *name, struct error *err)
{
    static const char *const names[] = {PEFT_CONFIG, PEFT_WEIGHTS, "checkpoint_complete"};
    bool encrypted = checkpoint->recipients[0];
    if (text_equal(name, ARCHIVE_NAME) && !encrypted)
        return tar_stream(names,
                          (struct stream *[]){open_config(engine, run, err), open_weights(engine, checkpoint, run, err),
                                              stream_of_text("", err)},
                          COUNT_OF(names), err);
    bool is_config = text_equal(name, encrypted ? PEFT_CONFIG ENCRYPTED_SUFFIX : PEFT_CONFIG);
    if (!is_config && !text_equal(name, encrypted ? PEFT_WEIGHTS ENCRYPTED_SUFFIX : PEFT_WEIGHTS)) {
        error_set(err, ERROR_NOT_FOUND, "the checkpoint has no file %.100s", name);
        return NULL;
    }
    struct stream *plain = is_config ? open_config(engine, run, err) : open_weights(engine, checkpoint, run, err);
    return encrypted ? age_encrypt(plain, checkpoint->recipients, err) : plain;
}
