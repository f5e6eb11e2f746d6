/* What a client asks of a run, and what it is told. The journal stores both as the codecs below write them, so their
 * enumerations and the order of their fields are part of the state directory's format. */
#pragma once

#include "base/codec.h"
#include "model/lora/optimizer.h"
#include "model/sample/sampling.h"
#include "model/train/loss.h"

#define ID_SIZE 96    /* of a session, run or sampler, with its terminator */
#define NAME_SIZE 256 /* of a checkpoint */
#define CHECKPOINT_PATH_SIZE (ID_SIZE + NAME_SIZE + 32)
#define MODEL_NAME_SIZE 1024
#define GROUP_NAME_SIZE 64
#define TENANT_NAME_SIZE 64
#define RESOURCES_SIZE 512

enum checkpoint_kind {
    CHECKPOINT_STATE = 0,    /* weights and optimizer */
    CHECKPOINT_SAMPLER = 1,  /* weights alone */
    CHECKPOINT_EXTERNAL = 2, /* the same, to be downloaded */
    CHECKPOINT_KINDS,
};

/* The middle part of a path: tinker://RUN/FOLDER/NAME. */
extern const char *const checkpoint_folders[CHECKPOINT_KINDS];

struct save {
    enum checkpoint_kind kind;
    const char *name;
    bool overwrite;
    int64_t lifetime;       /* seconds; 0 for ever */
    const char *metadata;   /* JSON, or NULL */
    const char *recipients; /* that its downloads are encrypted to, or NULL */
};

struct load {
    const char *path;
    bool optimizer;
};

enum request_kind {
    REQUEST_CREATE = 0, /* has nothing to add: a run's adapter is made before its first request */
    REQUEST_TRAIN = 1,
    REQUEST_STEP = 2,
    REQUEST_SAVE = 3,
    REQUEST_PUBLISH = 4, /* makes an unnamed sampler */
    REQUEST_LOAD = 5,
    REQUEST_REFUSED = 6, /* bad input, which still takes its seq_id and its place in the queue */
};

struct request {
    enum request_kind kind;
    union {
        struct train_request training;
        struct adam_settings adam;
        struct save save;
        struct load load;
        bool inflight; /* to publish: the run's earlier inflight samplers move on to these weights too */
        struct error refusal;
    };
};

static inline bool request_adds_gradient(const struct request *request)
{
    return request->kind == REQUEST_TRAIN && !request->training.forward_only;
}

struct output_shape {
    int length, width; /* as in its datum */
};

struct train_result {
    int datum_count;
    const struct output_shape *shapes;
    uint64_t logprob_count;
    const float *logprobs; /* of all datums, end to end */
    struct loss_summary summary;
};

enum result_kind {
    RESULT_FAILED = 0,
    RESULT_READY = 1, /* of creating or loading */
    RESULT_TRAINED = 2,
    RESULT_STEPPED = 3,
    RESULT_SAVED = 4,
    RESULT_PUBLISHED = 5,
    RESULT_SAMPLED = 6,
};

struct result {
    enum result_kind kind;
    union {
        struct error error;
        struct {
            const char *run, *path; /* the path is that of the checkpoint loaded or saved, if any */
        };
        struct train_result trained;
        double gradient_norm;
        const char *sampler;
        struct sample_result samples;
    };
};

/* Each returns whether the codec is still without failure. */
bool request_codec(struct codec *codec, struct request *request);
bool result_codec(struct codec *codec, struct result *result);
bool error_codec(struct codec *codec, struct error *error);
bool train_request_codec(struct codec *codec, struct train_request *training);
bool sampling_params_codec(struct codec *codec, struct sampling_params *sampling);
