#include "engine/command.h"

#include "base/text.h"

#include <string.h>

static void copy_item(char *out, size_t size, const char *item)
{
    if (item[0])
        text_format(out, size, "%.*s", (int)strcspn(item, ";"), item);
    else
        text_copy(out, size, "nothing more");
}

bool device_descriptions_differ(const struct device_description *one, const struct device_description *other,
                                struct device_difference *out)
{
    for (const char *a = one->text, *b = other->text; *a || *b; a += strspn(a, "; "), b += strspn(b, "; ")) {
        size_t length = strcspn(a, ";");
        if (length != strcspn(b, ";") || memcmp(a, b, length) != 0) {
            copy_item(out->one, sizeof out->one, a);
            copy_item(out->other, sizeof out->other, b);
            return true;
        }
        a += length;
        b += length;
    }
    return false;
}

enum repliers command_repliers(enum command_kind kind)
{
    switch (kind) {
    case COMMAND_STEP:
    case COMMAND_REDUCE:
    case COMMAND_RECEIVE:
    case COMMAND_IMPORT:
        return FIRST_REPLICA;
    case COMMAND_SET_AWAKE:
    case COMMAND_EXIT:
        return EACH_WORKER;
    default:
        return EACH_REPLICA;
    }
}

void command_header_codec(struct codec *codec, struct command *command)
{
    codec_value(codec, command->kind);
    codec_value(codec, command->tag);
    codec_value(codec, command->adapter);
    codec_value(codec, command->order);
    codec_value(codec, command->follows);
}

static void train_item_codec(struct codec *codec, struct train_item *item)
{
    bool has_images = train_request_has_images(&item->training);
    codec_value(codec, item->adapter);
    codec_value(codec, item->token_budget);
    codec_value(codec, item->shares_pass);
    codec_value(codec, item->tenant);
    codec_value(codec, has_images);
    train_request_codec(codec, &item->training, has_images);
}

/* Every rank runs the same program, so plain structures are sent as they lie in memory. */
bool command_codec(struct codec *codec, struct command *command)
{
    command_header_codec(codec, command);
    switch (command->kind) {
    case COMMAND_CREATE:
        codec_value(codec, command->create);
        break;
    case COMMAND_COPY:
        codec_value(codec, command->source);
        break;
    case COMMAND_RECEIVE:
    case COMMAND_IMPORT:
    case COMMAND_EXPORT:
        codec_value(codec, command->transfer);
        break;
    case COMMAND_STEP:
        codec_value(codec, command->step);
        break;
    case COMMAND_TRAIN:
        codec_value(codec, command->train.may_overcommit);
        codec_list(codec, command->train.items, command->train.count);
        for (int i = 0; i < command->train.count; i++)
            train_item_codec(codec, &command->train.items[i]);
        break;
    case COMMAND_DECODE:
        codec_value(codec, command->decode.clears);
        codec_list(codec, command->decode.items, command->decode.count);
        for (int i = 0; i < command->decode.count; i++) {
            struct decode_item *item = &command->decode.items[i];
            codec_value(codec, item->adapter);
            codec_value(codec, item->cancels);
            codec_value(codec, item->request.id);
            codec_value(codec, item->request.cache_key);
            codec_value(codec, item->request.tenant);
            sampling_params_codec(codec, &item->request.sampling);
        }
        break;
    case COMMAND_REDUCE:
        codec_value(codec, command->root);
        break;
    case COMMAND_SET_AWAKE:
        codec_value(codec, command->awake.count);
        codec_array(codec, command->awake.replicas, (size_t)command->awake.count);
        codec_value(codec, command->awake.newcomer);
        break;
    case COMMAND_PARK:
    case COMMAND_WAKE:
    case COMMAND_DROP:
    case COMMAND_DISCARD:
    case COMMAND_EXIT:
        break;
    }
    return !codec->failed;
}

static void decode_report_codec(struct codec *codec, struct decode_report *report)
{
    codec_value(codec, report->output_count);
    codec_array(codec, report->outputs, (size_t)report->output_count);
    codec_value(codec, report->cell_count);
    codec_array(codec, report->cells, (size_t)report->cell_count);
    codec_value(codec, report->ending_count);
    codec_array(codec, report->endings, (size_t)report->ending_count);
}

bool reply_codec(struct codec *codec, struct reply *reply)
{
    codec_value(codec, reply->declined);
    codec_value(codec, reply->failed);
    if (reply->failed) {
        codec_value(codec, reply->changed_nothing);
        codec_value(codec, reply->shortage);
        return error_codec(codec, &reply->error);
    }
    codec_value(codec, reply->step);
    codec_value(codec, reply->output_count);
    codec_array(codec, reply->outputs, reply->output_count);
    decode_report_codec(codec, &reply->decoded);
    return !codec->failed;
}
