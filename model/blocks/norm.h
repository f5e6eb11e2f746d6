/* The usual join: the sublayer reads an RMS norm of the residual stream, and its output is added to the stream. */
#pragma once

#include "model/block_kind.h"

extern const struct block_kind norm_block;

/* Gemma's join also normalizes the sublayer's output before adding it. It has no module: its two norms lie directly in
 * the layer. */
extern const struct block_kind sandwich_norm_block;

struct sandwich_norm_settings {
    bool feedforward; /* the norms have the names of those around the MLP, not of those around attention */
};
