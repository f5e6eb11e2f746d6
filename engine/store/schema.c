/* The database's format. Its number is SQLite's user_version.
 *
 * A released migration is never edited: a change is a new one at the end. Times are seconds since 1970. A column named
 * `file` or `snapshot` names a file under adapters/, and belongs in the view `files`. */
#include "base/memory.h"
#include "engine/store/internal.h"

const char *const schema_migrations[] = {
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value);"

    "CREATE TABLE sessions ("
    "  id TEXT PRIMARY KEY, tenant TEXT NOT NULL, created INTEGER NOT NULL, resources TEXT,"
    "  finished INTEGER, finish_reason TEXT, finish_detail TEXT,"
    "  details TEXT" /* JSON, as the client sent it: user_metadata, display_name, project_id and so on */
    ");"

    /* A run without a session only holds a checkpoint that was copied or uploaded. */
    "CREATE TABLE runs ("
    "  number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, session TEXT REFERENCES sessions,"
    "  tenant TEXT NOT NULL, project TEXT, last_request INTEGER,"
    "  created INTEGER NOT NULL, ended INTEGER, metadata TEXT,"
    "  base_model TEXT NOT NULL, fingerprint INTEGER NOT NULL,"
    "  rank INTEGER NOT NULL, train_attention INTEGER NOT NULL, train_mlp INTEGER NOT NULL,"
    "  train_unembed INTEGER NOT NULL, seed INTEGER NOT NULL, token_budget INTEGER NOT NULL,"
    "  group_name TEXT, resources TEXT,"
    "  snapshot TEXT, snapshot_entry INTEGER NOT NULL DEFAULT 0" /* the run as it was after that entry */
    ");"

    /* The journal. Its large values have tables of their own, because SQLite rewrites a whole row to change it. */
    "CREATE TABLE entries ("
    "  number INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL REFERENCES runs, seq_id INTEGER,"
    "  created INTEGER NOT NULL,"
    "  state INTEGER NOT NULL DEFAULT 0,"    /* enum entry_state */
    "  attempts INTEGER NOT NULL DEFAULT 0," /* `crashes` of struct journal_entry */
    "  file TEXT,"                           /* the checkpoint file that a load read */
    /* These two are struct replica_usage, and `folded` is its `reduced`. */
    "  replicas INTEGER NOT NULL DEFAULT 0, folded INTEGER NOT NULL DEFAULT 0,"
    "  UNIQUE (run, seq_id)"
    ");"
    "CREATE INDEX entries_in_order ON entries (run, number);"
    "CREATE TABLE requests (entry INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE, bytes BLOB NOT NULL);"
    "CREATE TABLE results (entry INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE, bytes BLOB NOT NULL);"

    "CREATE TABLE checkpoints ("
    "  number INTEGER PRIMARY KEY AUTOINCREMENT, public INTEGER NOT NULL DEFAULT 0, recipients TEXT,"
    "  path TEXT NOT NULL UNIQUE, run INTEGER NOT NULL REFERENCES runs, kind INTEGER NOT NULL, file TEXT NOT NULL,"
    "  size INTEGER NOT NULL, created INTEGER NOT NULL, expires INTEGER, metadata TEXT"
    ");"

    /* A sampler without a run is the base model. One with a run but no file is rebuilt by replaying its entry. */
    "CREATE TABLE samplers ("
    "  id TEXT PRIMARY KEY, session TEXT NOT NULL REFERENCES sessions, base_model TEXT NOT NULL,"
    "  fingerprint INTEGER NOT NULL, path TEXT, run TEXT REFERENCES runs (id), entry INTEGER NOT NULL, file TEXT,"
    "  inflight INTEGER NOT NULL"
    ");"
    "CREATE INDEX checkpoints_by_run ON checkpoints (run);"
    "CREATE INDEX runs_by_session ON runs (session);"
    "CREATE INDEX samplers_by_session ON samplers (session);"

    "CREATE INDEX entries_with_files ON entries (file) WHERE file IS NOT NULL;"
    "CREATE VIEW files (name) AS"
    "  SELECT snapshot FROM runs UNION SELECT file FROM entries WHERE file IS NOT NULL"
    "  UNION SELECT file FROM checkpoints UNION SELECT file FROM samplers;",
};

const int schema_format = COUNT_OF(schema_migrations);
