/* Tests base/codec.h by encoding and decoding a training request. */
#include "engine/request.h"
#include "tests/unit/unit.h"

#include <string.h>

static const int32_t tokens[] = {5, 6, 7}, targets[] = {1, 2, 3, 4, 5, 6};
static const float weights[] = {0, 1, -2, 3, 4, 5};

static const uint8_t file[] = "the bytes of an image";

static struct buffer encoded_train_request(bool has_images)
{
    struct input_image images[] = {{1, 1, {{IMAGE_JPEG, file, sizeof file}, {1, 2}, "digest"}},
                                   {0, 0, {{IMAGE_JPEG, file, sizeof file}, {1, 2}, "digest"}}};
    struct datum datums[] = {{3, 2, tokens, targets, {weights}}, {1, 0, tokens, targets, {NULL, weights, weights}}};
    for (int i = 0; has_images && i < 2; i++)
        datums[i].images = (struct input_images){1, &images[i]};
    struct request request = {REQUEST_TRAIN, .training = {{2, {0.5, 2}}, true, 2, datums, 77}};
    struct buffer bytes = {0};
    struct codec writer = codec_writer(&bytes, &unit_error);
    assert_ok(request_codec(&writer, &request));
    return bytes;
}

/* Decodes the first `size` bytes from a copy of exactly that size, so that a sanitizer catches a read past the end. */
static bool decode(const struct buffer *bytes, size_t size, struct request *out)
{
    struct buffer exact = {memcpy(unit_new(size, 1), bytes->data, size), size, size};
    struct codec reader = codec_reader(&exact, &unit_arena, &unit_error);
    *out = (struct request){0};
    return request_codec(&reader, out);
}

TEST(a_request_comes_back_as_it_was)
{
    struct buffer bytes = encoded_train_request(false);
    struct request request;
    assert_ok(decode(&bytes, bytes.size, &request));
    const struct train_request *training = &request.training;
    assert_true(training->forward_only && training->loss.settings[1] == 2 && training->datum_count == 2);
    assert_memory_equal(training->datums[0].targets, targets, sizeof targets);
    assert_memory_equal(training->datums[0].inputs[INPUT_WEIGHTS], weights, sizeof weights);
    assert_null(training->datums[1].inputs[INPUT_WEIGHTS]);
    buffer_free(&bytes);
}

TEST(equal_images_come_back_from_one_copy)
{
    struct buffer bytes = encoded_train_request(true);
    struct request request;
    assert_ok(decode(&bytes, bytes.size, &request));
    assert_true(request.kind == REQUEST_TRAIN && request.training.vision_fingerprint == 77);
    const struct input_image *first = request.training.datums[0].images.each,
                             *second = request.training.datums[1].images.each;
    assert_true(first->position == 1 && second->position == 0 && second->image.grid.columns == 2);
    assert_memory_equal(second->image.file.bytes, file, sizeof file);
    assert_ptr_equal(first->image.file.bytes, second->image.file.bytes);
    buffer_free(&bytes);
}

TEST(a_request_that_is_cut_short_anywhere_is_refused)
{
    struct buffer bytes = encoded_train_request(true);
    struct request request;
    for (size_t size = 0; size < bytes.size; size++)
        assert_false(decode(&bytes, size, &request));
    buffer_free(&bytes);
}

SUITE(codec, CASE(a_request_comes_back_as_it_was), CASE(equal_images_come_back_from_one_copy),
      CASE(a_request_that_is_cut_short_anywhere_is_refused))
