/* Tests of whether a model fits in memory, and of how it is split into shards. */
#include "launcher/placement/sizing.h"
#include "model/blocks/attention.h"
#include "model/blocks/mlp.h"
#include "model/blocks/norm.h"
#include "model/blocks/output.h"
#include "tests/unit/unit.h"

#include <string.h>

enum { ATTENTION = 1, MLP = 3, OUTPUT = 5 }; /* indexes of blocks */

/* Returns the shape of Llama 3.1 70B, which takes 131 GiB in bf16. */
static struct model_config llama_70b(void)
{
    struct model_config config = {.layers = 80, .hidden_size = 8192, .vocab_size = 128256, .dtype = DTYPE_BF16};
    struct layer_set all = config_all_layers(&config);
    config_add_block(&config, &norm_block, "", NULL, all);
    config_add_block(&config, &attention_block, "", &(struct attention_settings){64, 8, 128}, all);
    config_add_block(&config, &norm_block, "", NULL, all);
    config_add_block(&config, &mlp_block, "", &(struct mlp_settings){28672}, all);
    output_add(&config, "");
    return config;
}

TEST(a_model_that_does_not_fit_is_refused_with_the_smallest_replica_that_does)
{
    struct model_config large = llama_70b();
    struct host_load host = {"node", 48 * GIB, 1};
    assert_false(sizing_check(&large, &host, 1, 512, &unit_error));
    assert_non_null(strstr(unit_error.message, "--ranks-per-replica 4"));
    assert_false(sizing_check(&large, &host, 3, 512, &unit_error));
    assert_ok(sizing_check(&large, &host, 4, 512, &unit_error));
    assert_null(strstr(unit_error.message, "--token-budget"));

    host.memory = sizing_needed(&large, &host, 4, 2048);
    assert_false(sizing_check(&large, &host, 4, 8192, &unit_error));
    assert_non_null(strstr(unit_error.message, "--token-budget 2048"));
}

TEST(shards_cover_every_head_and_column_once)
{
    struct model_config large = llama_70b();
    for (int ranks = 1; ranks <= config_max_ranks(&large); ranks++) {
        int ends[MAX_BLOCKS] = {0};
        for (int rank = 0; rank < ranks; rank++) {
            struct shard shard = config_shard(&large, rank, ranks, 1);
            static const int sharded[] = {ATTENTION, MLP, OUTPUT};
            for (size_t i = 0; i < COUNT_OF(sharded); i++) {
                struct range outputs = shard.blocks[sharded[i]].tensors[0].shard.outputs;
                assert_int_equal(outputs.first, ends[sharded[i]]);
                ends[sharded[i]] += outputs.count;
            }
            struct head_shape heads = split_heads((struct split){rank, ranks}, 64, 8, 128).shape;
            assert_int_equal(heads.keys, (heads.group_offset + heads.queries - 1) / heads.group + 1);
        }
        assert_true(ends[ATTENTION] == 8192 && ends[MLP] == 28672 && ends[OUTPUT] == 128256);
    }
}

SUITE(sizing, CASE(a_model_that_does_not_fit_is_refused_with_the_smallest_replica_that_does),
      CASE(shards_cover_every_head_and_column_once))
