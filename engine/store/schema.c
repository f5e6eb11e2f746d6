/* The database's format. Its number is SQLite's user_version.
 *
 * A released migration is never edited: a change is a new one at the end. Times are seconds since 1970. A column named
 * `file` or `snapshot` names a file under adapters/, and needs a place in the view `files`, an index, a trigger that
 * reports it to `unused_files`, and a place in IN_USE of files.c. A migration that changes a definition ends by filling
 * the table `definitions` again. */
#include "base/memory.h"
#include "engine/store/internal.h"

const char *const schema_migrations[] = {
    /* Format 1 */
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
    "  attempts INTEGER NOT NULL DEFAULT 0," /* unused since format 2 */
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

    /* Format 2 */
    "CREATE TABLE history (id TEXT NOT NULL, commits INTEGER NOT NULL);" /* one row: see history.h */
    "INSERT INTO history VALUES (lower(hex(randomblob(8))), 0);"

    /* The journal's checksums and its chain of entries: see journal.h. */
    "ALTER TABLE runs ADD last_entry INTEGER NOT NULL DEFAULT 0;"
    "ALTER TABLE runs ADD checksum INTEGER;"
    "ALTER TABLE runs ADD held_back TEXT;" /* why tinkerd recover has stopped the run, if it has */
    "ALTER TABLE entries ADD previous INTEGER NOT NULL DEFAULT 0;"
    "ALTER TABLE entries ADD request_checksum INTEGER;"
    "ALTER TABLE entries ADD result_checksum INTEGER;"
    "ALTER TABLE entries ADD checksum INTEGER;"
    "UPDATE runs SET"
    "  last_entry = max(snapshot_entry, (SELECT coalesce(max(number), 0) FROM entries WHERE run = runs.number)),"
    "  checksum = checksum(id, rank, train_attention, train_mlp, train_unembed, seed, token_budget, snapshot,"
    "    snapshot_entry);"
    "UPDATE entries SET"
    "  previous = max((SELECT snapshot_entry FROM runs WHERE number = entries.run), (SELECT coalesce(max(number), 0)"
    "    FROM entries AS earlier WHERE earlier.run = entries.run AND earlier.number < entries.number)),"
    "  request_checksum = (SELECT checksum(bytes) FROM requests WHERE entry = number),"
    "  result_checksum = (SELECT checksum(bytes) FROM results WHERE entry = number);"
    "UPDATE entries SET"
    "  checksum = checksum(run, number, previous, seq_id, state, replicas, folded, file, request_checksum);"

    /* A large request or result is a file, and its `bytes` are empty: see blobs.h. */
    "ALTER TABLE requests ADD file_name TEXT;"
    "ALTER TABLE requests ADD file_size INTEGER;"
    "ALTER TABLE results ADD file_name TEXT;"
    "ALTER TABLE results ADD file_size INTEGER;"
    "CREATE INDEX requests_by_file ON requests (file_name) WHERE file_name IS NOT NULL;"
    "CREATE INDEX results_by_file ON results (file_name) WHERE file_name IS NOT NULL;"

    /* Where the checkpoint's label is: an enum label_place of labels.h. */
    "ALTER TABLE checkpoints ADD label INTEGER NOT NULL DEFAULT 0;"
    "CREATE INDEX checkpoints_without_labels ON checkpoints (number) WHERE label = 0;"

    /* The files that a sweep is to look at, as paths within the state directory: see files.h. */
    "CREATE TABLE unused_files (path TEXT PRIMARY KEY) WITHOUT ROWID;"
    "CREATE TRIGGER checkpoint_deleted AFTER DELETE ON checkpoints BEGIN"
    "  REPLACE INTO unused_files VALUES ('adapters/' || old.file), ('labels/' || old.number || '.json'); END;"
    "CREATE TRIGGER sampler_deleted AFTER DELETE ON samplers WHEN old.file IS NOT NULL BEGIN"
    "  REPLACE INTO unused_files VALUES ('adapters/' || old.file); END;"
    "CREATE TRIGGER sampler_file_replaced AFTER UPDATE OF file ON samplers WHEN old.file IS NOT NULL BEGIN"
    "  REPLACE INTO unused_files VALUES ('adapters/' || old.file); END;"
    "CREATE TRIGGER entry_deleted AFTER DELETE ON entries WHEN old.file IS NOT NULL BEGIN"
    "  REPLACE INTO unused_files VALUES ('adapters/' || old.file); END;"
    "CREATE TRIGGER entry_file_replaced AFTER UPDATE OF file ON entries"
    "  WHEN old.file IS NOT NULL AND old.file IS NOT new.file BEGIN"
    "  REPLACE INTO unused_files VALUES ('adapters/' || old.file); END;"
    "CREATE TRIGGER snapshot_replaced AFTER UPDATE OF snapshot ON runs WHEN old.snapshot IS NOT NULL BEGIN"
    "  REPLACE INTO unused_files VALUES ('adapters/' || old.snapshot); END;"
    "CREATE TRIGGER request_deleted AFTER DELETE ON requests WHEN old.file_name IS NOT NULL BEGIN"
    "  REPLACE INTO unused_files VALUES ('journal/' || old.file_name); END;"
    "CREATE TRIGGER result_deleted AFTER DELETE ON results WHEN old.file_name IS NOT NULL BEGIN"
    "  REPLACE INTO unused_files VALUES ('journal/' || old.file_name); END;"
    "DROP VIEW files;"
    "CREATE VIEW files (name) AS"
    "  SELECT snapshot FROM runs UNION SELECT file FROM entries WHERE file IS NOT NULL"
    "  UNION SELECT file FROM checkpoints UNION SELECT file FROM samplers"
    "  UNION SELECT substr(path, instr(path, '/') + 1) FROM unused_files;"
    "CREATE INDEX checkpoints_by_file ON checkpoints (file);"
    "CREATE INDEX checkpoints_by_expiry ON checkpoints (expires) WHERE expires IS NOT NULL;"
    "CREATE INDEX samplers_by_file ON samplers (file) WHERE file IS NOT NULL;"
    "CREATE INDEX runs_by_snapshot ON runs (snapshot) WHERE snapshot IS NOT NULL;"

    /* SQLite has no checksums, but each start compares every index with its table. So these indexes, which no query
     * needs, reveal a changed bit in any column that decides whose something is, what it is, or when it ends. */
    "CREATE INDEX sessions_mirror ON sessions (id, tenant, resources, finished);"
    "CREATE INDEX runs_mirror ON runs (number, tenant, ended, base_model, fingerprint, rank, train_attention,"
    "  train_mlp, train_unembed, seed, token_budget, group_name, resources, snapshot, held_back);"
    "CREATE INDEX checkpoints_mirror ON checkpoints (number, public, recipients, kind, expires, label);"
    "CREATE INDEX samplers_mirror ON samplers (id, base_model, fingerprint, path, run, entry, file, inflight);"
    /* The SQL that defines the tables is stored in the database too, and can be damaged like the rest. */
    "CREATE TABLE definitions AS SELECT checksum(sql) AS checksum FROM sqlite_schema;",

    /* Format 3 */
    "ALTER TABLE runs ADD optimizer INTEGER NOT NULL DEFAULT 0;" /* enum optimizer_id */
    /* A row that does not match its old checksum must not match its new one either. */
    "UPDATE runs SET"
    "  checksum = checksum(id, rank, train_attention, train_mlp, train_unembed, seed, token_budget, snapshot,"
    "    snapshot_entry, optimizer)"
    "  WHERE checksum = checksum(id, rank, train_attention, train_mlp, train_unembed, seed, token_budget, snapshot,"
    "    snapshot_entry);"
    "CREATE INDEX optimizers_mirror ON runs (number, optimizer);"
    "DELETE FROM definitions;"
    "INSERT INTO definitions SELECT checksum(sql) FROM sqlite_schema;",
};

const int schema_format = COUNT_OF(schema_migrations);
