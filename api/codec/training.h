/* Parses the body of forward and forward_backward, which is protobuf or, from SDKs before 0.25, JSON. */
#pragma once

#include "api/codec/wire.pb-c.h"
#include "engine/request.h"

#include <jansson.h>

#define TRAINING_MAX_DATUMS 65536

/* A datum is computed in one pass, where each target takes about 150 bytes of a worker's memory. */
#define DATUM_MAX_TARGETS ((size_t)1 << 22)

struct training_body {
    const char *run; /* the run's id, which the SDK calls model_id */
    int64_t seq_id;
    struct request request; /* REQUEST_TRAIN, or REQUEST_REFUSED with the error if the data or loss is invalid */
    bool forward_only;      /* what the message said, also if it is refused */
};

/* Parses a protobuf body into the arena. Fails only if the message cannot be unpacked or its seq_id is negative. Any
 * other mistake gives a REQUEST_REFUSED, which fails the future. */
bool training_parse(const struct buffer *bytes, struct arena *arena, struct training_body *out, struct error *err);

/* Parses a JSON body by converting it to the protobuf message. Fails only if model_id or seq_id cannot be read. The
 * pointers in `out` point into `body` or the arena. */
bool training_parse_json(const json_t *body, bool forward_only, struct arena *arena, struct training_body *out,
                         struct error *err);

/* Validates a message and converts it. Both parsers above end with this call. */
void training_from_message(const Wire__Training *wire, struct arena *arena, struct training_body *out);
