/* The usual join: the sublayer reads an RMS norm of the residual stream, and its output is added to the stream. */
#pragma once

#include "model/block_kind.h"

extern const struct block_kind norm_block;
