/* A row is one patch, and a batch has a segment for each image. The model is
 *
 *     x = linear(pixels) + position embeddings
 *     in each layer:  x += attention(layer_norm(x)),  with RoPE by the patch's row and column, and no causal mask
 *                     x += linear(gelu(linear(layer_norm(x))))
 *     a token = linear(gelu(linear(layer_norm(x) of a square of patches, side by side)))
 *
 * Only attention needs all of an image's rows at once. Everything from one layer's attention to the next one's is
 * computed a chunk of rows at a time, which keeps the wide tensors of the MLP small. */
#include "model/vision/encoder.h"

#include "base/progress.h"
#include "model/memory/bump_allocator.h"
#include "model/pass/batch.h"
#include "model/vision.h"

#include <math.h>
#include <stdlib.h>

/* The most rows in a chunk, and in a batch of several images. They are enough to keep the device busy. */
#define CPU_CHUNK_ROWS 2048
#define GPU_CHUNK_ROWS 16384

struct encoder {
    const struct model *model;
    const struct vision_config *vision;
    struct device *device;
    const struct encoder_task *tasks; /* one for each segment */
    struct batch_description batch;
    int square;     /* the patches of one token */
    int chunk_rows; /* a multiple of `square` */

    /* For all rows, or all tokens. */
    struct tensor stream, angles, qkv, attended, encodings;
    uint8_t *pixels; /* of one image at a time */

    /* For one chunk. `branch` holds a norm's output, and then the term that is added to the stream. */
    struct tensor patches, branch, hidden, merged, merger_hidden;

    void *workspace;
    struct rope_angles rope;
};

static int head_size(const struct vision_config *vision)
{
    return vision->hidden_size / vision->heads;
}

static int square_of(const struct model *model)
{
    return model->config.vision.merge * model->config.vision.merge;
}

static int max_chunk_rows(const struct model *model)
{
    return ROUND_UP(device_is_gpu(model->device) ? GPU_CHUNK_ROWS : CPU_CHUNK_ROWS, square_of(model));
}

static struct patch_grid patch_grid_of(const struct encoder *encoder, int segment)
{
    struct token_grid tokens = encoder->tasks[segment].image->grid;
    int merge = encoder->vision->merge;
    return (struct patch_grid){tokens.rows * merge, tokens.columns * merge, merge};
}

static int rows_of(const struct encoder *encoder, int segment)
{
    return token_grid_count(encoder->tasks[segment].image->grid) * encoder->square;
}

static size_t pixel_bytes(const struct encoder *encoder, int rows)
{
    return (size_t)rows * (size_t)(encoder->vision->patch_size * encoder->vision->patch_size) * IMAGE_CHANNELS;
}

/* Returns a projection without its tensors. Its weight has only a shape if the model is not loaded. */
static struct linear linear_of(const struct encoder *encoder, int layer, enum vision_tensor tensor)
{
    const struct weight *loaded = encoder->model->weights.vision;
    struct tensor_spec spec = vision_tensor_spec(&encoder->model->config, tensor);
    struct weight weight = loaded ? loaded[vision_slot(layer, tensor)]
                                  : (struct weight){{NULL, encoder->device->activations, spec.outputs, spec.inputs}};
    return (struct linear){{{weight.matrix, weight.vector, -1}}, 1, .workspace = encoder->workspace};
}

static struct attention attention_of(const struct encoder *encoder)
{
    int heads = encoder->vision->heads, width = encoder->vision->hidden_size;
    return (struct attention){
        .heads = {heads, heads, head_size(encoder->vision), 1},
        .batch = &encoder->batch,
        .qkv = encoder->qkv,
        .angles = encoder->angles,
        .bidirectional = true,
        .q = tensor_columns(encoder->qkv, 0, width),
        .k = tensor_columns(encoder->qkv, width, width),
        .out = encoder->attended,
        .workspace = encoder->workspace,
    };
}

static size_t workspace_size(const struct encoder *encoder)
{
    const struct device *device = encoder->device;
    struct attention attention = attention_of(encoder);
    size_t size = device->attention.bidirectional_workspace(device, &attention.heads);
    for (enum vision_tensor tensor = 0; tensor < VISION_TENSORS; tensor++) {
        if (vision_tensor_spec(&encoder->model->config, tensor).is_vector)
            continue;
        struct linear op = linear_of(encoder, 0, tensor);
        op.x = bump_tensor_shape(device->activations, encoder->chunk_rows, op.parts->weight.inputs);
        op.y = bump_tensor_shape(device->activations, encoder->chunk_rows, op.parts->weight.outputs);
        size = MAX(size, device->linear.workspace(device, &op, false));
    }
    return size;
}

static void allocate_tensors(struct encoder *encoder, struct bump_allocator *memory)
{
    const struct vision_config *vision = encoder->vision;
    enum dtype dtype = encoder->device->activations;
    int rows = encoder->batch.rows, width = vision->hidden_size, square = encoder->square, chunk = encoder->chunk_rows;
    encoder->stream = bump_alloc_tensor(memory, DTYPE_F32, rows, width);
    encoder->angles = bump_alloc_tensor(memory, DTYPE_F32, rows, head_size(vision));
    encoder->qkv = bump_alloc_tensor(memory, dtype, rows, 3 * width);
    encoder->attended = bump_alloc_tensor(memory, dtype, rows, width);
    encoder->encodings = bump_alloc_tensor(memory, dtype, rows / square, encoder->model->config.hidden_size);
    encoder->pixels = bump_alloc(memory, pixel_bytes(encoder, encoder->batch.max_segment_rows), 1);
    encoder->patches = bump_alloc_tensor(memory, dtype, chunk, (int)pixel_bytes(encoder, vision->frames));
    encoder->branch = bump_alloc_tensor(memory, dtype, chunk, width);
    encoder->hidden = bump_alloc_tensor(memory, dtype, chunk, vision->mlp_size);
    encoder->merged = bump_alloc_tensor(memory, dtype, chunk / square, square * width);
    encoder->merger_hidden = bump_alloc_tensor(memory, dtype, chunk / square, square * width);
    encoder->workspace = bump_alloc(memory, workspace_size(encoder), 1);
}

/* The first half of RoPE's frequencies follow a patch's row, and the same ones again its column. */
static void describe_rope(struct encoder *encoder, struct list_writer *lists)
{
    int each = head_size(encoder->vision) / 4;
    struct list frequencies = list_add(lists, 2 * (size_t)each, sizeof(float));
    struct list axes = list_add(lists, 2 * (size_t)each, sizeof(int32_t));
    struct list places = list_add(lists, (size_t)encoder->batch.rows * ROPE_AXES, sizeof(int32_t));
    encoder->rope = (struct rope_angles){places.device, frequencies.device, 1, encoder->angles, axes.device};
    if (!places.host)
        return;
    for (int i = 0; i < 2 * each; i++) {
        ((float *)frequencies.host)[i] = 1 / powf(encoder->vision->rope_base, (float)(i % each) / (float)each);
        ((int32_t *)axes.host)[i] = i / each;
    }
    int32_t *coordinates = places.host;
    for (int segment = 0; segment < encoder->batch.segment_count; segment++) {
        for (int row = 0; row < rows_of(encoder, segment); row++, coordinates += ROPE_AXES) {
            struct patch_place place = patch_grid_place(patch_grid_of(encoder, segment), row);
            coordinates[0] = place.row;
            coordinates[1] = place.column;
        }
    }
}

static void describe_segments(struct encoder *encoder, struct list_writer *lists)
{
    struct batch_description *batch = &encoder->batch;
    struct list segments = list_add(lists, (size_t)batch->segment_count, sizeof(struct segment));
    struct list row_segments = list_add(lists, (size_t)batch->rows, sizeof(int32_t));
    struct list positions = list_add(lists, (size_t)batch->rows, sizeof(int32_t));
    batch->segments = segments.device;
    batch->row_segments = row_segments.device;
    batch->positions = positions.device;
    if (!segments.host)
        return;
    for (int segment = 0, row = 0; segment < batch->segment_count; segment++) {
        ((struct segment *)segments.host)[segment] = (struct segment){row, rows_of(encoder, segment), 0, -1};
        for (int position = 0; position < rows_of(encoder, segment); position++)
            ((int32_t *)positions.host)[row++] = position;
    }
    segments_index(segments.host, batch->segment_count, row_segments.host);
}

static void describe(struct encoder *encoder, struct list_writer *lists)
{
    describe_segments(encoder, lists);
    describe_rope(encoder, lists);
}

static void add_image(struct encoder *encoder)
{
    struct batch_description *batch = &encoder->batch;
    struct segment segment = {.rows = rows_of(encoder, batch->segment_count++)};
    batch_description_include(batch, &segment);
    batch->rows += segment.rows;
    encoder->chunk_rows = encoder->square * batch_chunk_rows(batch->rows / encoder->square,
                                                             max_chunk_rows(encoder->model) / encoder->square);
}

/* Returns the bytes of the batch's tensors and lists. */
static size_t measure(struct encoder encoder)
{
    struct list_writer all = {0};
    allocate_tensors(&encoder, &all.host);
    describe(&encoder, &all);
    return all.host.used;
}

/* Returns a batch of the first image, and of as many of the next ones as fit. */
static struct encoder next_batch(const struct model *model, const struct encoder_task *tasks, int count,
                                 size_t available)
{
    struct encoder encoder = {model, &model->config.vision, model->device, tasks, .square = square_of(model)};
    add_image(&encoder);
    while (encoder.batch.segment_count < count) {
        struct encoder larger = encoder;
        add_image(&larger);
        if (larger.batch.rows > max_chunk_rows(model) || measure(larger) > available)
            break;
        encoder = larger;
    }
    return encoder;
}

size_t encoder_size(const struct model *model, const struct encoder_task *tasks, int count, size_t available)
{
    size_t size = 0;
    for (int done = 0; done < count;) {
        struct encoder encoder = next_batch(model, tasks + done, count - done, available);
        size = MAX(size, measure(encoder));
        done += encoder.batch.segment_count;
    }
    return size;
}

size_t encoder_workspace_size(const struct model *model, int tokens)
{
    return encoder_size(model, &(struct encoder_task){&(struct image){.grid = {1, tokens}}}, 1, 0);
}

static void project(const struct encoder *encoder, int layer, enum vision_tensor tensor, struct tensor x,
                    struct tensor y)
{
    struct linear op = linear_of(encoder, layer, tensor);
    op.x = x;
    op.y = y;
    encoder->device->linear.forward(encoder->device, &op);
}

/* Computes hidden = gelu(linear(x)), and returns it. */
static struct tensor project_with_gelu(const struct encoder *encoder, int layer, enum vision_tensor tensor,
                                       enum activation_kind gelu, struct tensor x, struct tensor hidden)
{
    struct linear op = linear_of(encoder, layer, tensor);
    op.x = x;
    op.y = tensor_rows(hidden, 0, x.rows);
    op.activation = (struct activation){{gelu}, op.y};
    encoder->device->linear.forward(encoder->device, &op);
    return op.activation.hidden;
}

/* Adds `branch` to `stream`, and sets y to the norm of that sum. */
static void add_and_normalize(const struct encoder *encoder, int layer, enum vision_tensor norm, struct tensor stream,
                              struct tensor branch, struct tensor y)
{
    const struct weight *weights = &encoder->model->weights.vision[vision_slot(layer, norm)];
    encoder->device->vision.layer_norm(encoder->device, &(struct layer_norm){stream, branch, y, weights[0].vector,
                                                                             weights[1].vector, VISION_NORM_EPSILON});
}

/* Computes a layer's q, k and v for the chunk that starts at row `first`, given the stream's last term. */
static void begin_layer(const struct encoder *encoder, int layer, int first, struct tensor branch)
{
    add_and_normalize(encoder, layer, VISION_ATTENTION_NORM, tensor_rows(encoder->stream, first, branch.rows), branch,
                      branch);
    project(encoder, layer, VISION_QKV, branch, tensor_rows(encoder->qkv, first, branch.rows));
}

/* Takes a chunk from the output of a layer's attention to that of its MLP, which it leaves in `branch`. */
static void end_layer(const struct encoder *encoder, int layer, int first, struct tensor branch)
{
    project(encoder, layer, VISION_ATTENTION_OUTPUT, tensor_rows(encoder->attended, first, branch.rows), branch);
    add_and_normalize(encoder, layer, VISION_MLP_NORM, tensor_rows(encoder->stream, first, branch.rows), branch,
                      branch);
    struct tensor hidden =
        project_with_gelu(encoder, layer, VISION_UP, encoder->vision->activation, branch, encoder->hidden);
    project(encoder, layer, VISION_DOWN, hidden, branch);
}

/* Returns a view of the rows first, first + step, and so on. */
static struct tensor every(struct tensor tensor, int step, int first)
{
    tensor = tensor_rows(tensor, first, tensor.rows / step);
    tensor.stride *= (size_t)step;
    return tensor;
}

static void merge(const struct encoder *encoder, int first, struct tensor branch)
{
    int square = encoder->square, tokens = branch.rows / square;
    struct tensor stream = tensor_rows(encoder->stream, first, branch.rows),
                  merged = tensor_rows(encoder->merged, 0, tokens);
    for (int i = 0; i < square; i++)
        add_and_normalize(encoder, 0, VISION_MERGER_NORM, every(stream, square, i), every(branch, square, i),
                          tensor_columns(merged, i * branch.width, branch.width));
    struct tensor hidden =
        project_with_gelu(encoder, 0, VISION_MERGER_UP, ACTIVATION_GELU, merged, encoder->merger_hidden);
    project(encoder, 0, VISION_MERGER_DOWN, hidden, tensor_rows(encoder->encodings, first / square, tokens));
}

static bool upload_pixels(const struct encoder *encoder, int segment, struct error *err)
{
    struct patch_grid grid = patch_grid_of(encoder, segment);
    struct image_size size = {grid.rows * encoder->vision->patch_size, grid.columns * encoder->vision->patch_size};
    size_t bytes = pixel_bytes(encoder, rows_of(encoder, segment));
    uint8_t *pixels = memory_new(bytes, 1, err);
    bool ok = pixels && image_decode(encoder->tasks[segment].image->file, size, pixels, err);
    if (ok)
        encoder->device->upload(encoder->device, encoder->pixels, pixels, bytes);
    free(pixels);
    return ok;
}

/* Takes the image that starts at row `first` from its pixels to the first layer's attention. */
static void embed(const struct encoder *encoder, int segment, int first)
{
    const struct vision_config *vision = encoder->vision;
    struct device *device = encoder->device;
    struct patches patches = {encoder->pixels, patch_grid_of(encoder, segment), 0, vision->patch_size, vision->frames};
    memcpy(patches.means, vision->means, sizeof patches.means);
    memcpy(patches.deviations, vision->deviations, sizeof patches.deviations);
    int rows = rows_of(encoder, segment);
    const float *table = encoder->model->weights.vision[vision_slot(0, VISION_POSITION_EMBEDDINGS)].vector;
    device->vision.position_embeddings(device,
                                       &(struct position_embeddings){table, vision->position_side, patches.grid,
                                                                     tensor_rows(encoder->stream, first, rows)});
    for (; patches.first < rows; patches.first += encoder->chunk_rows) {
        struct tensor branch = tensor_rows(encoder->branch, 0, MIN(encoder->chunk_rows, rows - patches.first));
        patches.out = tensor_rows(encoder->patches, 0, branch.rows);
        device->vision.patches(device, &patches);
        project(encoder, 0, VISION_PATCH_EMBEDDING, patches.out, branch);
        begin_layer(encoder, 0, first + patches.first, branch);
    }
}

static void run_layers(const struct encoder *encoder)
{
    struct device *device = encoder->device;
    struct attention attention = attention_of(encoder);
    device->attention.rope_angles(device, &encoder->rope);
    for (int layer = 0; layer < encoder->vision->layers; layer++) {
        device->attention.prepare(device, &attention);
        device->attention.forward(device, &attention);
        for (int first = 0; first < encoder->batch.rows; first += encoder->chunk_rows) {
            struct tensor branch =
                tensor_rows(encoder->branch, 0, MIN(encoder->chunk_rows, encoder->batch.rows - first));
            end_layer(encoder, layer, first, branch);
            if (layer + 1 < encoder->vision->layers)
                begin_layer(encoder, layer + 1, first, branch);
            else
                merge(encoder, first, branch);
            progress_advance(); /* a GPU's queue is short, so the host gets this far only if the GPU gets on too */
        }
    }
}

static void download_encodings(const struct encoder *encoder)
{
    for (int segment = 0, first = 0; segment < encoder->batch.segment_count; segment++) {
        const struct encoder_task *task = &encoder->tasks[segment];
        struct tensor rows = tensor_rows(encoder->encodings, first, token_grid_count(task->image->grid));
        encoder->device->download(encoder->device, task->encoding->rows, rows.data, tensor_extent(rows));
        task->encoding->is_computed = true;
        first += rows.rows;
    }
}

/* The lists follow the tensors in `memory`. */
static bool place(struct encoder *encoder, void *memory, struct error *err)
{
    struct bump_allocator tensors = {memory};
    size_t size = measure(*encoder);
    allocate_tensors(encoder, &tensors);
    struct list_writer lists = {{memory_new(size - tensors.used, 1, err)}, tensors.base + tensors.used};
    if (!lists.host.base)
        return false;
    describe(encoder, &lists);
    encoder->device->upload(encoder->device, lists.device, lists.host.base, lists.host.used);
    free(lists.host.base);
    return true;
}

static bool run_batch(struct encoder *encoder, void *memory, const struct image **failed, struct error *err)
{
    if (!place(encoder, memory, err)) {
        *failed = encoder->tasks[0].image; /* only a batch of one image can be large */
        return false;
    }
    for (int segment = 0, first = 0; segment < encoder->batch.segment_count; first += rows_of(encoder, segment++)) {
        if (!upload_pixels(encoder, segment, err)) {
            *failed = encoder->tasks[segment].image;
            return false;
        }
        embed(encoder, segment, first);
        progress_advance(); /* decoding a large file takes a second or two, however few its tokens are */
    }
    run_layers(encoder);
    download_encodings(encoder);
    return true;
}

bool encoder_run(const struct model *model, const struct encoder_task *tasks, int count, size_t available, void *memory,
                 const struct image **failed, struct error *err)
{
    for (int done = 0; done < count;) {
        struct encoder encoder = next_batch(model, tasks + done, count - done, available);
        if (!run_batch(&encoder, memory, failed, err))
            return false;
        done += encoder.batch.segment_count;
    }
    return true;
}
