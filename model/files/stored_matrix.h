/* Finds a weight matrix in a model's files, in whichever format they hold it. A matrix of [rows][columns] whose usual
 * name is NAME, such as "...q_proj.weight" or "...experts.down_proj", is stored as
 *
 *     plain   NAME         bf16, fp16 or fp32 [rows][columns]
 *     FP8     NAME         [rows][columns]                    NAME_scale_inv  [blocks down][blocks across]
 *     MXFP4   NAME_blocks  bytes [rows][columns / 32][16]     NAME_scales     [rows][columns / 32]
 *     INT4    NAME_packed  int32 [rows][columns / 8]          NAME_scale      [rows][groups]
 *
 * The divisions round up. The stack of a layer's experts has one more dimension in front. */
#pragma once

#include "model/config.h"
#include "model/files/safetensors.h"

struct stored_shape {
    int rows, columns; /* `rows` is 0 for a tensor of one dimension */
    int experts;       /* 0 if the tensor is one matrix */
    bool inputs_first; /* unless it is quantized, a matrix is stored as [columns][rows] */
};

bool stored_matrix_exists(const struct safetensors *files, const char *name);

/* Sets `out` to the whole matrix, or to one expert's. Fails, naming the tensor, if one is missing or has the wrong
 * shape or type. */
bool stored_matrix_find(const struct safetensors *files, const struct quantization_config *quantization,
                        const char *name, struct stored_shape shape, int expert, struct matrix_source *out,
                        struct error *err);

/* Does the same for a matrix in FP8 whose one scale is the tensor `scale_name`, as an embedding's may be. */
bool stored_matrix_find_with_scale(const struct safetensors *files, const char *name, const char *scale_name,
                                   struct stored_shape shape, struct matrix_source *out, struct error *err);

/* Widens the first `count` inputs of one output to fp32. Returns false if they are quantized and out of the range that
 * kernels can take (kernels/format.h). */
bool stored_matrix_read_row(const struct matrix_source *source, size_t output, size_t count, float *out);
