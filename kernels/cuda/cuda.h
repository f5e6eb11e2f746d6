/* An NVIDIA GPU as a device. This folder is built into a module that is loaded only where a GPU is wanted. */
#pragma once

#include "kernels/device.h"

struct cuda_options {
    const char *address; /* on the PCI bus; if it is empty, the GPUs that CUDA sees are taken in turn: */
    int turn;

    /* After a fault CUDA can do nothing more in this process. It must not return. */
    void (*fatal)(const char *message);
};

/* The calling thread is the only one that may use the device. */
typedef struct device *cuda_creator(const struct cuda_options *options, struct error *err);
__attribute__((visibility("default"))) cuda_creator cuda_create;

/* The module and the program share structures, so they must be of one version. */
__attribute__((visibility("default"))) extern const char cuda_module_version[];

/* All of the device's work goes through this stream, a cudaStream_t. */
void *cuda_stream(struct device *device);
