/* Tests of whether a model fits in memory, and of how it is split into shards. */
#include "launcher/placement/sizing.h"
#include "tests/unit/unit.h"

#include <string.h>

/* This is the shape of Llama 3.1 70B, which takes 131 GiB in bf16. */
static struct model_config large = {.layers = 80,
                                    .hidden_size = 8192,
                                    .mlp_size = 28672,
                                    .vocab_size = 128256,
                                    .query_heads = 64,
                                    .key_heads = 8,
                                    .head_size = 128,
                                    .dtype = DTYPE_BF16};

TEST(a_model_that_does_not_fit_is_refused_with_the_smallest_replica_that_does)
{
    memset(large.blocks, 1 << BLOCK_ATTENTION | 1 << BLOCK_MLP, (size_t)large.layers);
    large.blocks[large.layers] = 1 << BLOCK_OUTPUT;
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
    for (int ranks = 1; ranks <= config_max_ranks(&large); ranks++) {
        int ends[PROJECTION_COUNT] = {0};
        for (int rank = 0; rank < ranks; rank++) {
            struct shard shard = config_shard(&large, rank, ranks);
            static const enum projection sharded[] = {PROJECTION_Q, PROJECTION_UP, PROJECTION_UNEMBED};
            for (size_t i = 0; i < COUNT_OF(sharded); i++) {
                assert_int_equal(shard.projections[sharded[i]].outputs.first, ends[sharded[i]]);
                ends[sharded[i]] += shard.projections[sharded[i]].outputs.count;
            }
            int last_key = (shard.heads.group_offset + shard.heads.queries - 1) / shard.heads.group;
            assert_int_equal(shard.heads.keys, last_key + 1);
        }
        assert_true(ends[PROJECTION_Q] == 8192 && ends[PROJECTION_UP] == 28672 && ends[PROJECTION_UNEMBED] == 128256);
    }
}

SUITE(sizing, CASE(a_model_that_does_not_fit_is_refused_with_the_smallest_replica_that_does),
      CASE(shards_cover_every_head_and_column_once))
