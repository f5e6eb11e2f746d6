/* A request on its way in: its key, its route, and its body. */
#pragma once

#include "api/routes/routes.h"

#include <microhttpd.h>

/* From the headers. It gives the route, or else a response. A request that is refused still has its body read and
 * thrown away: a client that is cut off while sending would never see why, and would try again. */
const struct route *intake_admit(struct exchange *exchange, struct MHD_Connection *connection, const char *method,
                                 const char *url, bool tls);

/* What its body may take in memory. */
size_t intake_expected_size(const struct exchange *exchange, struct MHD_Connection *connection);

void intake_add(struct exchange *exchange, const char *data, size_t size);

/* Decompresses the body, and gives the JSON for a route that reads it. */
bool intake_finish(struct exchange *exchange, struct MHD_Connection *connection, const struct route *route,
                   json_t **json, struct error *err);
