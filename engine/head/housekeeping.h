/* The housekeeping thread does what is due because time has passed. It finishes abandoned sessions, wakes the runs
 * that have to unload or end, evicts idle samplers, removes unused files, and frees what nothing refers to. */
#pragma once

/* The argument is the engine. The function returns when the engine is stopping. */
void *housekeeping_thread(void *argument);
