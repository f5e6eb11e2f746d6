#include "model/sample/outputs.h"

#include "base/random.h"

#include <sys/param.h>

/* One row of one of a job's logprob tables. */
struct table_row {
    int32_t *tokens;
    float *logprobs;
    int count;
};

enum { TOP, TARGETS, ALTERNATIVES, TABLES };

struct tables {
    struct table_row each[TABLES];
};

static struct table_row row_of(const struct writable_table *table, int row, int width)
{
    size_t start = (size_t)row * (size_t)width;
    return width > 0 ? (struct table_row){table->tokens + start, table->logprobs + start, width}
                     : (struct table_row){0};
}

/* Returns the table rows that the logits at a sequence's `position` fill in. A row that is not wanted has a count of
 * 0. */
static struct tables tables_of(const struct sequence *sequence, int position)
{
    const struct decode_job *job = sequence->job;
    const struct sampling_params *sampling = &job->sampling;
    if (!sequence_is_prompt(sequence))
        return (struct tables){
            {[TOP] = row_of(&sequence->top, sequence->length - sampling->prompt_length, sampling->completion_top)}};
    return (struct tables){{
        [TOP] = row_of(&job->top, position + 1, position + 1 >= sampling->first_scored ? sampling->prompt_top : 0),
        [TARGETS] = row_of(&job->targets, position, sampling->targets.width),
        [ALTERNATIVES] = row_of(&job->alternatives, position, sampling->alternatives),
    }};
}

void outputs_clear(struct outputs *outputs)
{
    outputs->count = 0;
    outputs->chooses_tokens = false;
}

bool outputs_can_add_row(const struct outputs *outputs)
{
    return outputs->first_cells[outputs->count] + 1 + TABLES * SAMPLING_MAX_WIDTH <= MAX_STEP_CELLS;
}

/* Returns how the token in one column of a table is chosen. Alternatives invert the seed's bits, so that their random
 * numbers differ from the completions'. */
static struct choice choice_for(const struct sampling_params *sampling, int table, int column, int position)
{
    if (table == ALTERNATIVES)
        return (struct choice){CHOICE_DRAW, sampling->temperature, 0, 1,
                               random_unit(random_at(~sampling->seed, (uint64_t)column), (uint64_t)position)};
    return (struct choice){table == TARGETS ? CHOICE_GIVEN : column == 0 ? CHOICE_BEST : CHOICE_NEXT_BEST};
}

static void add_cell(struct outputs *outputs, int32_t token, struct choice choice)
{
    int cell = outputs->first_cells[outputs->count]++;
    outputs->cells[cell] = (struct cell){token};
    outputs->choices[cell] = choice;
    outputs->chooses_tokens = outputs->chooses_tokens || choice.kind != CHOICE_GIVEN;
}

/* An output's first cell is for the token that follows it in the sequence. The cells of its tables come after that. */
void outputs_add_if_needed(struct outputs *outputs, int row, struct sequence *sequence, int position)
{
    const struct sampling_params *sampling = &sequence->job->sampling;
    bool is_prompt = sequence_is_prompt(sequence);
    if (is_prompt ? position < sequence->job->first_output : position + 1 < sequence->length)
        return;
    outputs->rows[outputs->count] = row;
    outputs->sequences[outputs->count++] = sequence;
    outputs->first_cells[outputs->count] = outputs->first_cells[outputs->count - 1];
    if (is_prompt)
        add_cell(outputs, sampling->prompt[position + 1], (struct choice){CHOICE_GIVEN});
    else
        add_cell(outputs, 0, sequence_next_draw(sequence));
    struct tables tables = tables_of(sequence, position);
    for (int table = 0; table < TABLES; table++)
        for (int i = 0; i < tables.each[table].count; i++)
            add_cell(outputs, tables.each[table].tokens[i], choice_for(sampling, table, i, position));
}

void outputs_attach(struct outputs *outputs, struct batch *batch, int chunk_rows)
{
    batch->output_count = outputs->count;
    batch->outputs = outputs->rows;
    batch->first_cells = outputs->first_cells;
    batch->cells = outputs->cells;
    batch->choices = outputs->chooses_tokens ? outputs->choices : NULL;
    batch->chunks = outputs->chunks;
    for (int first = 0; first < outputs->count; first += chunk_rows)
        outputs->chunks[batch->chunk_count++] = (struct output_chunk){first, MIN(outputs->count - first, chunk_rows)};
}

void outputs_deliver(const struct outputs *outputs, const struct batch *batch, const struct cell *cells,
                     const struct model_config *config, const struct detokenizer *detokenizer)
{
    for (int output = 0; output < outputs->count; output++) {
        struct sequence *sequence = outputs->sequences[output];
        const struct decode_job *job = sequence->job;
        const struct cell *next = &cells[outputs->first_cells[output]], *cell = next + 1;
        int position = batch->positions[outputs->rows[output]];
        struct tables tables = tables_of(sequence, position);
        for (const struct table_row *table = tables.each; table < tables.each + TABLES; table++) {
            for (int i = 0; i < table->count; i++, cell++) {
                table->tokens[i] = cell->token;
                table->logprobs[i] = cell->token >= 0 ? cell->logprob : 0;
            }
        }
        if (!sequence_is_prompt(sequence))
            sequence_extend(sequence, next->token, next->logprob, config, detokenizer);
        else if (job->prompt_logprobs && position + 1 >= job->sampling.first_scored)
            job->prompt_logprobs[position + 1] = next->logprob;
    }
}
