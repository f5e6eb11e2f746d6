/* Signed URLs, which work without an API key until they expire. A URL is BASE/PURPOSE/TOKEN/NAME, where PURPOSE is
 * "download" or "upload" and TOKEN is EXPIRES.TENANT.SUBJECT.SIGNATURE. The tenant is the one that asked for the URL,
 * and its use counts against that tenant's limits. The subject is any text that says what the URL gives access to. The
 * signature covers the purpose and the rest of the token, but not NAME. */
#pragma once

#include "api/http_request.h"

#define SIGNED_SUBJECT_SIZE 512

/* Returns the URL, allocated in the request's arena. `expires` is in seconds since 1970. */
const char *signed_url_make(struct http_request *request, const char *purpose, const char *subject, int64_t expires,
                            const char *name, struct error *err);

/* Extracts the token's subject, and sets the request's tenant. Fails with ERROR_NOT_FOUND if the token has expired or
 * its signature is wrong. */
bool signed_url_check(struct http_request *request, const char *purpose, const char *token,
                      char subject[SIGNED_SUBJECT_SIZE], struct error *err);
