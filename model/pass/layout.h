/* Where everything of a pass lies in the workspace, and how much that takes. */
#pragma once

#include "model/pass/pass.h"

/* In bytes. */
struct layout_size {
    size_t device, host;
    size_t kept; /* the part of the device's that holds layers' activations */
};

/* For a pass whose batch has been counted, with its present recomputation. */
struct layout_size layout_measure(struct pass *pass);

/* After the model has been given that much memory: places the tensors, and writes and uploads the description. */
void layout_place(struct pass *pass);

/* The ways to recompute are numbered from 0, which keeps everything, and each takes less memory than the one before. */
struct recomputation layout_recomputation(const struct model_config *config, int level);
int layout_most_recomputation(const struct model_config *config);

/* The first with which the pass fits in `room` bytes and keeps within the model's limit on activations, or the last. */
int layout_least_recomputation(struct pass *pass, size_t room);

/* For training on one datum of so many tokens. The model needs only its config, slice and device. */
size_t layout_least_workspace(struct model *model, int rows, int lora_rank);
