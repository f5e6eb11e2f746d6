/* Tests of whether a model fits in memory, and of how it is split into shards. */
#include "kernels/cpu/cpu.h"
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
    struct model_config config = {
        .layers = 80, .hidden_size = 8192, .vocab_size = 128256, .context_length = 131072, .dtype = DTYPE_BF16};
    struct layer_set all = config_all_layers(&config);
    config_add_block(&config, &norm_block, "", NULL, all);
    config_add_block(&config, &attention_block, "", &(struct attention_settings){64, 8, 128}, all);
    config_add_block(&config, &norm_block, "", NULL, all);
    config_add_block(&config, &mlp_block, "", &(struct mlp_settings){28672}, all);
    output_add(&config, "");
    return config;
}

/* Returns one worker of that model on a CPU. */
static struct host_load worker_of(int ranks, int stages, size_t memory)
{
    static struct model_config config;
    static struct device cpu;
    config = llama_70b();
    cpu = cpu_for_planning(1);
    return (struct host_load){"node", 1, {&config, &cpu, ranks, stages, ranks, 512, 32, .memory = memory}};
}

static bool fits(struct host_load host)
{
    struct memory_plan plan;
    return sizing_plan(&host.options, &plan, &unit_error) && sizing_check(&host, &plan, &unit_error);
}

static void assert_refused(struct host_load host, const char *message)
{
    assert_false(fits(host));
    assert_non_null(strstr(unit_error.message, message));
}

TEST(a_model_that_does_not_fit_is_refused_with_the_smallest_replica_that_does)
{
    assert_refused(worker_of(1, 1, 44 * GIB), "--ranks-per-replica 4 --pipeline-stages 1");
    assert_null(strstr(unit_error.message, "--token-budget"));
    assert_false(fits(worker_of(3, 1, 44 * GIB)));
    assert_ok(fits(worker_of(4, 1, 44 * GIB)));
}

TEST(a_token_budget_or_a_lora_rank_that_would_fit_is_named)
{
    struct host_load host = worker_of(4, 1, 0);
    struct memory_plan plan = memory_plan_make(&host.options);
    host.options.memory = memory_plan_needed(&plan, 1);
    assert_ok(fits(host));
    host.options.token_budget = 2048;
    assert_refused(host, "--token-budget 512");
    host.options.token_budget = 512;
    host.options.lora_rank = 128;
    assert_refused(host, "--lora-rank 32");
}

TEST(stages_that_the_model_cannot_have_are_refused_by_name)
{
    assert_refused(worker_of(81, 81, SIZE_MAX), "--pipeline-stages is 81, but each stage needs a layer, so 80");
    assert_refused(worker_of(130, 2, SIZE_MAX), "stages of 65 ranks");
    assert_refused(worker_of(4, 3, SIZE_MAX), "does not divide");
    assert_ok(fits(worker_of(128, 2, SIZE_MAX)));
}

TEST(a_host_holds_the_weights_of_each_stage_once)
{
    struct host_load whole = worker_of(1, 1, 0), staged = worker_of(4, 2, 0);
    struct memory_plan plan = memory_plan_make(&staged.options);
    size_t weights = memory_plan_make(&whole.options).weights, own = plan.run.pool + plan.pass.total;
    assert_in_range(plan.weights, weights / 4, weights / 4 + GIB);
    assert_int_equal(memory_plan_needed(&plan, 2), 2 * (plan.weights + own));
    assert_int_equal(memory_plan_needed(&plan, 8), weights + 8 * own);
}

TEST(a_longer_datum_never_needs_less_than_a_shorter_one)
{
    struct host_load host = worker_of(2, 2, 0);
    size_t shorter = 0;
    static const int lengths[] = {1, 512, 513, 1024, 1025, 2047, 2048, 2049};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        host.options.sequence_length = lengths[i];
        size_t size = memory_plan_make(&host.options).pass.total;
        assert_true(size >= shorter);
        shorter = size;
    }
    host.options.sequence_length = 131073;
    assert_refused(host, "--sequence-length is 131073");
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
      CASE(a_token_budget_or_a_lora_rank_that_would_fit_is_named),
      CASE(stages_that_the_model_cannot_have_are_refused_by_name), CASE(a_host_holds_the_weights_of_each_stage_once),
      CASE(a_longer_datum_never_needs_less_than_a_shorter_one), CASE(shards_cover_every_head_and_column_once))
