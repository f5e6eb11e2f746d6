/* The matrices of a LoRA adapter, where they lie in a file, and which slices of them a rank holds.
 *
 * Each trained projection has two matrices, its "factors": A as [LoRA rank][inputs], and B transposed, as
 * [LoRA rank][outputs]. A layer's experts share the factor on the side of the residual stream, and each expert has its
 * own copy of the other factor.
 *
 * A file has the whole matrices end to end, whatever the ranks. It goes layer by layer, with the unembedding last, and
 * within a layer in the order of the blocks and their tensor lists, with A before B.
 *
 * A rank holds only the matrices of its stage, and each is of one of two kinds:
 *
 *   - "Split", if no two ranks of the stage compute with the same element. Each holds only its own columns and experts.
 *   - "Shared" otherwise: A of a column-parallel projection, B of a row-parallel one, the experts' common factor, and
 *     the factors of duplicated key heads and of replicated projections. Each rank of the stage holds all of it, and
 *     its gradient is the sum of theirs.
 *
 * A rank's array has its split matrices and then its shared ones, each kind in the order of the file. So a replica of
 * one rank has the file's array. A rank "owns" its split parameters, and the first rank of a stage the shared ones too,
 * which gives each parameter one owner in a replica. */
#pragma once

#include "base/memory.h"
#include "model/lora/optimizer_kind.h"
#include "model/shard.h"

#define LORA_MAX_RANK 1024

struct lora_config {
    int rank; /* the LoRA rank */
    bool train_attention, train_mlp, train_unembed;
    enum optimizer_id optimizer; /* of the run that trains the adapter, or that trained it */
};

/* A factor is [copies][LoRA rank][width]. It has a copy for each expert, or else one. */
struct factor_shape {
    size_t copies, width;
};

/* Checks that the LoRA rank is in range, and that something is trained. */
bool lora_check(const struct lora_config *config, struct error *err);

/* Returns whether an adapter with this config has factors for the tensor. */
bool lora_trains(const struct lora_config *config, const struct tensor_spec *tensor);

/* Like shard_next_tensor, for the projections that the adapter trains. They come in the order of the file. */
bool lora_next_projection(const struct model_config *model, const struct shard *shard, const struct lora_config *config,
                          struct tensor_cursor *cursor);

/* Returns the shape of a projection's whole factor A or B. */
struct factor_shape lora_shape(const struct tensor_spec *projection, bool is_b);

/* Returns the number of parameters in the whole adapter. */
size_t lora_parameter_count(const struct model_config *model, const struct lora_config *config);

/* Returns the most parameters that any of a replica's `ranks` holds. */
size_t lora_largest_share(const struct model_config *model, const struct lora_config *config, int ranks, int stages);

/* Consecutive parameters, of a file or of a rank's array. */
struct parameter_range {
    size_t first, count;
};

enum matrix_kind { MATRIX_SPLIT, MATRIX_SHARED, MATRIX_KINDS };

/* One factor, and the slice of it that a rank holds, which is [copies.count][LoRA rank][columns.count]. */
struct lora_matrix {
    int layer, block, index; /* name its projection: see struct tensor_cursor */
    bool is_b;
    enum matrix_kind kind;
    struct factor_shape whole;
    struct range copies, columns;
    struct parameter_range in_file; /* the whole factor */
    struct parameter_range held;    /* the slice, in the rank's array */
};

/* Calls `visit` with each slice that a rank of a stage holds of a factor, once for all the layers that have the factor.
 * The slice's layer is not set, nor where it begins. */
void lora_visit_slices(const struct model_config *model, const struct lora_config *config, int stage_size,
                       void (*visit)(void *context, const struct lora_matrix *matrix), void *context);

/* What one rank holds of an adapter. */
struct lora_layout {
    int lora_rank;
    size_t count;                    /* of the rank's array */
    size_t split_count, owned_count; /* of the parameters at its start that are split, and that the rank owns */
    size_t file_count;               /* of the whole adapter */
    int matrix_count;
    struct lora_matrix *matrices; /* in the order of the file */
};

/* Makes the layout of the rank that has `shard`. Its list of matrices lives in the arena. */
bool lora_layout_make(const struct model_config *model, const struct lora_config *config, const struct shard *shard,
                      struct arena *arena, struct lora_layout *out, struct error *err);

/* Returns the index within the whole factor of the element that has the index `element` within the slice. */
size_t lora_layout_whole_index(const struct lora_layout *layout, const struct lora_matrix *matrix, size_t element);

/* A "window" is any range of a file's array. The parameters of one kind that a rank owns in it are consecutive in the
 * rank's array, and are called a "piece". This returns where the piece lies there. It may be empty. */
struct parameter_range lora_layout_piece(const struct lora_layout *layout, enum matrix_kind kind,
                                         struct parameter_range window);

/* These copy a piece out of the values of its window, and into them. Both arrays are in host memory. */
void lora_layout_gather(const struct lora_layout *layout, enum matrix_kind kind, struct parameter_range window,
                        const float *values, float *piece);
void lora_layout_scatter(const struct lora_layout *layout, enum matrix_kind kind, struct parameter_range window,
                         float *values, const float *piece);
