/* The output head, which is the last block of every model. model/transformer/unembed.h computes with it. */
#pragma once

#include "model/block_kind.h"

enum { OUTPUT_HEAD }; /* its one tensor */

extern const struct block_kind output_block;

/* Ends a config's blocks in the usual way: with the final norm, which the files call `norm_module`, and the head. */
void output_add(struct model_config *config, const char *norm_module);
