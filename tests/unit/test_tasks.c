#include "base/clock.h"
#include "engine/head/tasks.h"
#include "tests/unit/unit.h"

#include <semaphore.h>
#include <stdatomic.h>

#define SHARE_THREADS 256
#define TASK_COUNT 1100 /* more than the pool has threads */

static sem_t may_return;
static atomic_int started;

static void block(void *owner)
{
    (void)owner;
    started++;
    while (sem_wait(&may_return) != 0)
        continue;
}

static void await_started(int count)
{
    for (double end = clock_now() + 20; started < count && clock_now() < end;)
        clock_sleep(0.001);
    assert_int_equal(started, count);
}

TEST(tasks_of_one_share_leave_threads_for_others_and_all_run_in_the_end)
{
    struct tasks *tasks = tasks_create("task", &unit_error);
    assert_ok(tasks != NULL);
    struct task_share busy = {0}, quiet = {0};
    struct task *many = unit_new(TASK_COUNT, sizeof *many), other = {block, .share = &quiet};
    sem_init(&may_return, 0, 0);
    for (int i = 0; i < TASK_COUNT; i++) {
        many[i] = (struct task){block, .share = &busy};
        tasks_wake(tasks, &many[i]);
    }
    await_started(SHARE_THREADS);
    tasks_wake(tasks, &other);
    await_started(SHARE_THREADS + 1);

    assert_false(tasks_is_idle(tasks, &many[TASK_COUNT - 1]));
    tasks_wake(tasks, &many[TASK_COUNT - 1]); /* it has not started, so it runs once */
    tasks_wake(tasks, &many[0]);              /* it has, so it runs twice */
    for (int i = 0; i < TASK_COUNT + 2; i++)
        sem_post(&may_return);
    tasks_destroy(tasks);
    assert_int_equal(started, TASK_COUNT + 2);
    sem_destroy(&may_return);
}

SUITE(tasks, CASE(tasks_of_one_share_leave_threads_for_others_and_all_run_in_the_end))
