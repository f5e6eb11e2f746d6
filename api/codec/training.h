/* The body of forward_backward. */
#pragma once

#include "api/codec/wire.pb-c.h"
#include "engine/request.h"

#include <jansson.h>

#define TRAINING_MAX_DATUMS 65536

struct training_body {
    const char *run;
    int64_t seq_id;
    struct request request; /* REQUEST_REFUSED if anything else in it is wrong */
};

/* Fails only if the bytes are no such message at all. All that it gives lives in the arena. */
bool training_decode(const struct buffer *bytes, struct arena *arena, struct training_body *out, struct error *err);

/* As SDKs before 0.25 send it. It is turned into the same message, which the last function reads for both. */
bool training_decode_json(const json_t *body, bool forward_only, struct arena *arena, struct training_body *out,
                          struct error *err);
void training_from_message(const Wire__Training *wire, struct arena *arena, struct training_body *out);
