/* The text model of Nemotron 3 Nano Omni and of Nemotron 3.5 Super VL, which have different names for one class. */
#include "model/families/nemotron_h.h"

const struct family nemotron_h_omni_family = {
    .name = {"NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Nano_Omni_Reasoning_V3"},
    .multimodal = {"nemotron_h_omni", "NemotronH_Omni_Reasoning_V3"},
    .prefixes = {{"language_model.backbone.", "language_model."}, {"language_model.model.", "language_model."}},
    .embedding = "embeddings",
    .counts_layers = true,
    .default_context_length = 4096,
    .read = nemotron_h_read,
};
