/* The table of all kinds of blocks. */
#include "model/blocks/attention.h"
#include "model/blocks/delta.h"
#include "model/blocks/experts.h"
#include "model/blocks/gated_residual.h"
#include "model/blocks/latent.h"
#include "model/blocks/mamba.h"
#include "model/blocks/mlp.h"
#include "model/blocks/ngram_embedding.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"

/* clang-format off */
const struct block_kind *const block_kinds[] = {
    &attention_block,
    &delta_block,
    &experts_block,
    &gated_residual_block,
    &latent_block,
    &mamba_block,
    &mlp_block,
    &ngram_embedding_block,
    &norm_block,
    &output_block,
    &sandwich_norm_block,
    &shared_expert_block,
};
/* clang-format on */
