/* Parses the body of forward and forward_backward, which is protobuf or, from SDKs before 0.25, JSON. */
#pragma once

#include "api/codec/wire.pb-c.h"
#include "engine/request.h"

#include <jansson.h>

#define TRAINING_MAX_DATUMS 65536

/* A datum is computed in one pass, where each target takes about 150 bytes of a worker's memory. */
#define DATUM_MAX_TARGETS ((size_t)1 << 22)

/* How many tokens an image takes depends on the model. So a body is first parsed, which tells its run, and then read.
 */
struct training_body {
    const char *run; /* the run's id, which the SDK calls model_id */
    int64_t seq_id;
    bool forward_only; /* what the message said, also if it is refused */
    const Wire__Training *message;

    /* REQUEST_TRAIN, which has no datums until it is read, or REQUEST_REFUSED with the error if the data or loss is
     * invalid. That fails the future. */
    struct request request;
};

static inline struct training_body training_body_of(const Wire__Training *message)
{
    return (struct training_body){message->model_id,
                                  message->seq_id,
                                  message->forward_only,
                                  message,
                                  {REQUEST_TRAIN, .training.forward_only = message->forward_only}};
}

/* Parses a protobuf body into the arena. Fails only if the message cannot be unpacked or its seq_id is negative. */
bool training_parse(const struct buffer *bytes, struct arena *arena, struct training_body *out, struct error *err);

/* Parses a JSON body by converting it to the protobuf message. Fails only if model_id or seq_id cannot be read. The
 * pointers in `out` point into `body` or the arena. */
bool training_parse_json(const json_t *body, bool forward_only, struct arena *arena, struct training_body *out,
                         struct error *err);

/* Validates the message for a model, and turns it into the body's request, unless that has been refused already. */
void training_read(struct training_body *body, const struct model_config *config, struct arena *arena);
