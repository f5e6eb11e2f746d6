/* What is due because time has passed, rather than because of a request: chores, and collecting what nobody needs. */
#pragma once

/* A thread's function, whose argument is the engine. It returns once that is stopping. */
void *housekeeping_thread(void *argument);
