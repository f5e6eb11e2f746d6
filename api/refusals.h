/* Counts and logs the requests that fail in an HTTP response. The engine does the same for those that fail in a future.
 */
#pragma once

#include "api/http_request.h"

/* Notes that the request has failed, unless no user will see that: the SDK waits out an ERROR_BUSY, and ignores what
 * becomes of a ROUTE_BACKGROUND. Call it before the body is freed. http_respond_error calls it. */
void refusals_note(const struct http_request *request, const struct error *error);
