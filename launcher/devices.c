#include "launcher/devices.h"

#include "base/file.h"
#include "base/text.h"
#include "kernels/cuda/cuda.h"

#include <dlfcn.h>
#include <libgen.h>
#include <unistd.h>

#define MODULE "tinkerd-cuda.so"

/* Beside the program, as in a build directory; in an installation, wherever that has been moved; or where configure
 * was told. It is never closed, since CUDA leaves threads behind. */
static void *open_module(struct error *err)
{
    char program[PATH_MAX] = "", paths[3][PATH_MAX];
    const char *folder = readlink("/proc/self/exe", program, sizeof program - 1) > 0 ? dirname(program) : PKGLIBDIR;
    text_format(paths[0], PATH_MAX, "%s/" MODULE, folder);
    text_format(paths[1], PATH_MAX, "%s/../lib/" PACKAGE_NAME "/" MODULE, folder);
    text_copy(paths[2], PATH_MAX, PKGLIBDIR "/" MODULE);
    for (int i = 0; i < 3; i++) {
        if (!file_exists(paths[i]))
            continue;
        void *module = dlopen(paths[i], RTLD_NOW | RTLD_LOCAL);
        if (!module)
            error_set(err, ERROR_USER, "the CUDA module does not load: %s", dlerror());
        else if (!text_equal(dlsym(module, "cuda_module_version"), PACKAGE_VERSION))
            error_set(err, ERROR_USER, "%s belongs to another version of tinkerd", paths[i]);
        else
            return module;
        return NULL;
    }
    error_set(err, ERROR_USER, "this tinkerd was built without CUDA: there is no " MODULE);
    return NULL;
}

static void end_job(const char *message)
{
    world_fail("%s; ending the job", message);
}

static bool open_gpu(const struct device_wish *wish, struct chosen_device *out, struct error *err)
{
    if (text_equal(wish->kind, "auto") && wish->gpu && !wish->gpu[0])
        return fail(err, ERROR_USER, "there is not a GPU for each worker");
    void *module = open_module(err);
    if (!module)
        return false;
    cuda_creator *create = (cuda_creator *)dlsym(module, "cuda_create");
    out->fabric = dlsym(module, "nccl_fabric");
    out->device = create(&(struct cuda_options){wish->gpu ? wish->gpu : "", wish->turn, end_job}, err);
    return out->device != NULL;
}

static bool settle(struct communicator *peers, struct chosen_device *out, struct error *err)
{
    if (collective_agree(peers, out->device != NULL, err))
        return true;
    if (out->device)
        out->device->destroy(out->device);
    out->device = NULL;
    out->fabric = NULL;
    return false;
}

bool devices_choose(const struct device_wish *wish, struct communicator *peers, struct chosen_device *out,
                    struct error *err)
{
    *out = (struct chosen_device){0};
    if (!text_equal(wish->kind, "cpu")) {
        (void)open_gpu(wish, out, &out->reason);
        if (settle(peers, out, &out->reason)) {
            error_set(&out->reason, ERROR_USER, "each worker has a GPU");
            return true;
        }
        if (text_equal(wish->kind, "cuda"))
            return fail(err, ERROR_USER, "--device cuda: %s", out->reason.message);
    }
    out->device = cpu_create(&wish->cpu, err);
    return settle(peers, out, err);
}
