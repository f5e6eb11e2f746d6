#include "model/sample/copies.h"

#include <string.h>

void copies_add(struct copies *copies, struct memory_pool *pool, struct copy copy)
{
    if (copies->count == MAX_COPIES)
        memory_pool_drain_steps(pool);
    copies->each[copies->count++] = copy;
}

void copies_move(struct copies *to, struct copies *from)
{
    memcpy(to->each, from->each, (size_t)from->count * sizeof *from->each);
    to->count = from->count;
    from->count = 0;
}

void copies_run(struct copies *copies, struct device *device)
{
    for (const struct copy *copy = copies->each; copy < copies->each + copies->count; copy++) {
        if (copy->to.rows == 1)
            device->copy(device, copy->to.data, copy->from.data, (size_t)copy->to.width * sizeof(float));
        else
            device->rows.copy(device, copy->to, copy->from);
    }
    copies->count = 0;
}
