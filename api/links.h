/* Signed URLs, which work without a key until they expire: BASE/PURPOSE/TOKEN/NAME. A token holds its subject and its
 * time, and their signature with the purpose. */
#pragma once

#include "api/exchange.h"

#define LINK_SECONDS 3600
#define LINK_SUBJECT_SIZE 512

/* In the exchange's arena. */
const char *links_make(struct exchange *exchange, const char *purpose, const char *subject, int64_t expires,
                       const char *name, struct error *err);

bool links_check(const struct exchange *exchange, const char *purpose, const char *token,
                 char subject[LINK_SUBJECT_SIZE], struct error *err);
