#include "model/files/detokenizer.h"
#include "tests/fuzz/fuzz.h"

#define VOCABULARY 12

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const int32_t tokens[VOCABULARY] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    struct error err;
    struct detokenizer *detokenizer = detokenizer_load(fuzz_write("tokenizer.json", data, size), VOCABULARY, &err);
    for (int count = 1; detokenizer && count <= VOCABULARY; count++)
        (void)detokenizer_completes(detokenizer, tokens, count, "a b");
    detokenizer_destroy(detokenizer);
    return 0;
}
