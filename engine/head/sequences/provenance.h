/* Checks the spans with which a datum says where its tokens came from, and fetches what the loss needs from the records
 * of the sequences that they name. docs/losses.md has the rules.
 *
 * A sequence's id is FUTURE:INDEX, and the id of a sample's future is START:SAMPLER:NUMBER, where START names this
 * start of the server, and SAMPLER begins with its session's id. So an id shows whose sequence it names even if nothing
 * else is known of it. */
#pragma once

#include "engine/head/state.h"

/* The most targets of one request that may need a summary. Their summaries take 528 MiB. */
#define MAX_REQUEST_SUMMARIES ((size_t)1 << 21)

/* Takes a training request that has passed train_request_check. If its loss uses records, this sets the datums'
 * `sampled` and `summaries`, in the arena. It fails with ERROR_SERVER only if the request is not at fault. */
bool provenance_resolve(const struct run *run, struct request *request, struct arena *arena, struct error *err);
