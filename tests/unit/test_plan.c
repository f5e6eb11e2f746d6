/* Tests of the micro-batch plan, and of packing a micro-batch into prefix trees. */
#include "model/train/micro_batch_plan.h"
#include "model/train/packing.h"
#include "tests/unit/unit.h"

#include <string.h>

/* Returns a datum whose first `shared` tokens are those of `relative`. */
static struct datum random_datum(int length, const struct datum *relative, int shared)
{
    int32_t *tokens = unit_new(length, sizeof *tokens);
    float *weights = unit_new(length, sizeof *weights);
    for (int i = 0; i < length; i++) {
        tokens[i] = i < shared ? relative->tokens[i] : unit_between(0, 1 << 20);
        weights[i] = (float)unit_between(0, 1);
    }
    return (struct datum){length, 0, tokens, tokens, {weights}};
}

static struct datum *random_trees(int count)
{
    struct datum *datums = unit_new(count, sizeof *datums);
    for (int i = 0; i < count; i++) {
        const struct datum *relative = &datums[unit_between(0, i)];
        int shared = unit_between(0, relative->length);
        datums[i] = random_datum(shared + unit_between(shared == 0, 40), relative, shared);
    }
    return datums;
}

/* Checks that following a target's row back through its segment's ancestors gives the tokens of the target's datum. */
static void assert_spells(const struct batch *batch, int row, const struct packed_target *target)
{
    const struct segment *segment = batch->segments;
    while (row >= segment->first_row + segment->rows)
        segment++;
    assert_int_equal(batch->positions[row], target->target);
    for (int position = target->target; position >= 0; position--) {
        while (position < segment->position)
            segment = &batch->segments[segment->parent];
        assert_true(position < segment->position + segment->rows);
        assert_int_equal(batch->tokens[segment->first_row + position - segment->position],
                         target->datum->tokens[position]);
    }
}

static void check_micro_batch(const struct micro_batch_plan *plan, const struct micro_batch *micro_batch,
                              const struct datum *datums, int *uses)
{
    struct train_request training = {.datum_count = micro_batch->count,
                                     .datums = unit_new(micro_batch->count, sizeof *datums)};
    for (int i = 0; i < micro_batch->count; i++) {
        training.datums[i] = datums[plan->order[micro_batch->first + i]];
        uses[plan->order[micro_batch->first + i]]++;
    }
    struct packed_batch packed;
    assert_ok(packing_make(&(struct train_input){unit_new(1, sizeof(struct adapter)), &training}, 1, &unit_arena,
                           &packed, &unit_error));
    assert_int_equal(packed.batch.rows, micro_batch->rows);
    const struct batch *batch = &packed.batch;
    assert_int_equal(packed.target_count, batch->first_cells[batch->output_count]);
    for (const struct packed_target *target = packed.targets; target < packed.targets + packed.target_count; target++) {
        int output = 0;
        while (batch->first_cells[output + 1] <= target->cell)
            output++;
        assert_spells(batch, batch->outputs[output], target);
        assert_true(output < packed.loss_starts[1] || target->datum->inputs[INPUT_WEIGHTS][target->target] == 0);
    }
}

TEST(every_datum_is_computed_once_and_sees_only_its_own_tokens)
{
    for (int round = 0; round < 100; round++) {
        int count = unit_between(1, 30), *uses = unit_new(count, sizeof *uses);
        struct datum *datums = random_trees(count);
        struct micro_batch_limits limits = {unit_between(1, 300), unit_between(1, 4), 0};
        struct micro_batch_plan plan;
        assert_ok(micro_batch_plan_make(datums, count, &limits, &unit_arena, &plan, &unit_error));
        for (const struct micro_batch *micro_batch = plan.micro_batches;
             micro_batch < plan.micro_batches + plan.micro_batch_count; micro_batch++) {
            assert_in_range(micro_batch->replica, 0, limits.replicas - 1);
            check_micro_batch(&plan, micro_batch, datums, uses);
        }
        for (int i = 0; i < count; i++)
            assert_int_equal(uses[i], 1);
    }
}

TEST(each_group_stays_on_one_replica_and_computes_its_prompt_once)
{
    struct datum prompts[] = {random_datum(192, NULL, 0), random_datum(192, NULL, 0)}, datums[16];
    for (int i = 0; i < 16; i++)
        datums[i] = random_datum(256, &prompts[i % 2], 192);
    struct micro_batch_plan plan;
    assert_ok(
        micro_batch_plan_make(datums, 16, &(struct micro_batch_limits){512, 2, 0}, &unit_arena, &plan, &unit_error));
    assert_int_equal(plan.micro_batch_count, 2);
    assert_int_equal(plan.micro_batches[0].rows + plan.micro_batches[1].rows, 2 * (192 + 8 * 64));
    assert_int_not_equal(plan.micro_batches[0].replica, plan.micro_batches[1].replica);
}

SUITE(plan, CASE(every_datum_is_computed_once_and_sees_only_its_own_tokens),
      CASE(each_group_stays_on_one_replica_and_computes_its_prompt_once))
