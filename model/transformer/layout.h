/* Where everything of a pass lies in the workspace, and how much that takes. */
#pragma once

#include "model/pass/pass.h"

/* For a pass whose batch has been counted: reserves the workspace, places the tensors, and uploads the description. */
bool layout_allocate(struct pass *pass, struct error *err);

/* For training on one datum of so many tokens. The model needs only its config, slice and device. */
size_t layout_min_workspace(struct model *model, int rows, int lora_rank);
