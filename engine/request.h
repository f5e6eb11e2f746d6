/* The requests that a client sends to a run, and their results. The journal stores both as the codecs below write
 * them, so the enums' numbers and the order of the fields are part of the state directory's format. */
#pragma once

#include "base/codec.h"
#include "model/lora/optimizer.h"
#include "model/sample/sampling.h"
#include "model/train/loss.h"

#define ID_SIZE 96    /* of the id of a session, run or sampler, with its terminator */
#define NAME_SIZE 256 /* of a checkpoint's name */
#define CHECKPOINT_PATH_SIZE (ID_SIZE + NAME_SIZE + 32)
#define MODEL_NAME_SIZE 1024
#define GROUP_NAME_SIZE 64
#define TENANT_NAME_SIZE 64
#define RESOURCES_SIZE 512

enum checkpoint_kind {
    CHECKPOINT_STATE = 0,    /* weights and optimizer */
    CHECKPOINT_SAMPLER = 1,  /* weights alone */
    CHECKPOINT_EXTERNAL = 2, /* weights alone, saved to be downloaded */
    CHECKPOINT_KINDS,
};

/* For each kind of checkpoint, the FOLDER in tinker://RUN/FOLDER/NAME. */
extern const char *const checkpoint_folders[CHECKPOINT_KINDS];

struct save_request {
    enum checkpoint_kind kind;
    const char *name;
    bool overwrite;
    int64_t lifetime;       /* seconds; 0 for ever */
    const char *metadata;   /* JSON, or NULL */
    const char *recipients; /* the age keys to which downloads are encrypted, or NULL */
};

/* The optimizer that a client has asked for, if it has. */
struct optimizer_choice {
    bool is_given;
    enum optimizer_id optimizer; /* AdamW unless it is given */
};

struct load_request {
    const char *path;
    bool optimizer;                 /* load the optimizer's state too */
    struct optimizer_choice choice; /* is checked when the request arrives, and is not stored */
};

/* Says where some tokens of a datum came from: a range of one sampled sequence, or of its prompt. */
struct span {
    const char *sequence; /* its id */
    bool is_sampled;
    int64_t offset, length;
};

/* The spans that cover one field of a datum, in order. A count of 0 means that the client gave none. */
struct span_list {
    size_t count;
    const struct span *spans;
};

struct datum_spans {
    struct span_list input, targets;
};

enum request_kind {
    REQUEST_CREATE = 0,         /* does nothing but load the new run, which creates its adapter */
    REQUEST_TRAIN = 1,          /* forward or forward_backward */
    REQUEST_UNCHECKED_STEP = 2, /* an optim_step of format 1, which is taken, and so replayed, even if it overflows */
    REQUEST_SAVE = 3,
    REQUEST_MAKE_SAMPLER = 4, /* makes an ephemeral sampler of the run's current weights */
    REQUEST_LOAD = 5,
    REQUEST_REFUSED = 6,    /* bad input, which still takes its seq_id and its place in the queue */
    REQUEST_ADAMW_STEP = 7, /* an optim_step of format 2, which does not name its optimizer */
    REQUEST_STEP = 8,       /* optim_step */

    /* How a REQUEST_TRAIN is stored if it has images. It is read back as a REQUEST_TRAIN. */
    REQUEST_TRAIN_WITH_IMAGES = 9,
};

struct request {
    enum request_kind kind;
    union {
        struct train_request training;
        struct optimizer_settings step;
        struct save_request save;
        struct load_request load;
        bool inflight; /* the new sampler follows the run: see struct sampler_record */
        struct error refusal;
    };
    const struct datum_spans *spans; /* for each datum of `training`, until the request is accepted; not stored */
};

static inline bool request_adds_gradient(const struct request *request)
{
    return request->kind == REQUEST_TRAIN && !request->training.forward_only;
}

static inline bool request_is_step(const struct request *request)
{
    return request->kind == REQUEST_STEP || request->kind == REQUEST_ADAMW_STEP ||
           request->kind == REQUEST_UNCHECKED_STEP;
}

struct output_shape {
    int length, width; /* the shape of one datum's logprobs: see struct datum */
};

struct train_result {
    int datum_count;
    const struct output_shape *shapes;
    uint64_t logprob_count;
    const float *logprobs; /* of all datums, end to end */
    struct loss_metrics metrics;
};

enum result_kind {
    RESULT_FAILED = 0,
    RESULT_READY = 1, /* the run was created, or a checkpoint was loaded */
    RESULT_TRAINED = 2,
    RESULT_STEPPED = 3,
    RESULT_SAVED = 4,
    RESULT_SAMPLER_MADE = 5,
    RESULT_SAMPLED = 6,
};

struct result {
    enum result_kind kind;
    union {
        struct error error;
        struct {
            const char *run, *path; /* `path` is the checkpoint that was loaded or saved, if any */
        };
        struct train_result trained;
        double gradient_norm;
        const char *sampler;
        struct sample_result sampled;
    };
};

/* Each writes or reads a structure (see base/codec.h), and returns false if the codec has failed. One that is read
 * must be zeroed beforehand. */
bool request_codec(struct codec *codec, struct request *request);
bool result_codec(struct codec *codec, struct result *result);
bool error_codec(struct codec *codec, struct error *error);
bool train_request_codec(struct codec *codec, struct train_request *training, bool has_images);
bool sampling_params_codec(struct codec *codec, struct sampling_params *sampling);
