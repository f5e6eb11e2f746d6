/* The protobuf body of forward_backward. */
#pragma once

#include "engine/request.h"

struct training_body {
    const char *run;
    int64_t seq_id;
    struct request request; /* REQUEST_REFUSED if anything else in it is wrong */
};

/* Fails only if the bytes are no such message at all. All that it gives lives in the arena. */
bool training_decode(const struct buffer *bytes, struct arena *arena, struct training_body *out, struct error *err);
