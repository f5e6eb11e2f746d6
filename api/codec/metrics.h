/* The server's status in Prometheus's text format. */
#pragma once

#include "base/buffer.h"

#include <jansson.h>

#define METRICS_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* Appends every metric to `out`. `status` is the result of status_json. */
bool metrics_write(const json_t *status, struct buffer *out, struct error *err);
