/* An NVIDIA GPU as a `struct device`. This folder is built into the module tinkerd-cuda.so, which a worker loads only
 * if it wants a GPU. */
#pragma once

#include "kernels/device.h"

struct cuda_options {
    const char *pci_address; /* the GPU's PCI bus id, or an empty string */
    /* Without an address, this index selects among the GPUs that CUDA sees, modulo their number. */
    int fallback_index;

    /* Called with a message after a fault, when CUDA can do nothing more in this process. It must not return. */
    void (*fatal)(const char *message);
};

/* Opens the GPU, or returns NULL and sets `err`. Only the calling thread may use the device. */
typedef struct device *cuda_creator(const struct cuda_options *options, struct error *err);
__attribute__((visibility("default"))) cuda_creator cuda_create;

/* The module and the program share structures, so the program checks that their versions are equal. */
__attribute__((visibility("default"))) extern const char cuda_module_version[];

/* Returns the cudaStream_t on which all of the device's work runs. */
void *cuda_stream(struct device *device);
