-- A dump of a log in format 1. The Journal has the first two events, and put off the third.
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1718837607;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE checkpoint (key TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "checkpoint" VALUES('ring/1',4096);
CREATE TABLE chunks (
        id INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT,
        first_at INTEGER NOT NULL, last_at INTEGER NOT NULL, lines BLOB NOT NULL);
INSERT INTO "chunks" VALUES(1,'a',1799075222667023,1799075222667023,CAST('{"schema":"temporality.event/1","event_id":"5b4ef0d871b963954bc359015070bd03","occurred_at":"2027-01-04T15:07:02.667023Z","source":{"id":"fs-agent@host-a","integration":"fs-agent","version":"0.1.0"},"context":{"project":"shop","run":"a"},"type":"filesystem.run_registered","data":{}}
' AS BLOB));
INSERT INTO "chunks" VALUES(2,'a',1799075222667038,1799075222667045,CAST('{"schema":"temporality.event/1","event_id":"20aeee9033610d51775967186108a9d0","occurred_at":"2027-01-04T15:07:02.667038Z","source":{"id":"fs-agent@host-a","integration":"fs-agent","version":"0.1.0"},"context":{"project":"shop","run":"a"},"type":"filesystem.denied","data":{"count":1,"operation":"read","path":"sent"}}
{"schema":"temporality.event/1","event_id":"1514a79dda64ba30eb7248ed9c52db87","occurred_at":"2027-01-04T15:07:02.667045Z","source":{"id":"fs-agent@host-a","integration":"fs-agent","version":"0.1.0"},"context":{"project":"shop","run":"a"},"type":"filesystem.denied","data":{"count":1,"operation":"read","path":"later"}}
' AS BLOB));
INSERT INTO "chunks" VALUES(3,'a',1799075222969402,1799075222969402,CAST('{"schema":"temporality.event/1","event_id":"76b2a677a3cb0f510038609d538212c5","occurred_at":"2027-01-04T15:07:02.969402Z","source":{"id":"fs-agent@host-a","integration":"fs-agent","version":"0.1.0"},"context":{"project":"shop","run":"a"},"type":"filesystem.changed","data":{"count":2,"operation":"write","path":"src/a"}}
' AS BLOB));
INSERT INTO "chunks" VALUES(4,'local-1001-a',1799075222970097,1799075222970097,CAST('{"schema":"temporality.event/1","event_id":"bdf2a16a93b18872e166df12aecebedc","occurred_at":"2027-01-04T15:07:02.970097Z","source":{"id":"fs-agent@host-a","integration":"fs-agent","version":"0.1.0"},"context":{"run":"local-1001-a","actor":{"id":"uid:1001","type":"user"}},"type":"filesystem.denied","data":{"count":1,"operation":"read","path":".env","reported_by":1001}}
' AS BLOB));
INSERT INTO "chunks" VALUES(5,NULL,1799075222970106,1799075222970106,CAST('{"schema":"temporality.event/1","event_id":"6d0424663de4632e40fb1c571c42a050","occurred_at":"2027-01-04T15:07:02.970106Z","source":{"id":"fs-agent@host-a","integration":"fs-agent","version":"0.1.0"},"context":{"actor":{"id":"uid:1002","type":"user"}},"type":"filesystem.denied","data":{"count":1,"operation":"read","path":".env","reported_by":1002}}
' AS BLOB));
INSERT INTO "chunks" VALUES(6,'local-1000-a',1799075222970109,1799075222970109,CAST('{"schema":"temporality.event/1","event_id":"ccf73826207320b9063c90d930101db9","occurred_at":"2027-01-04T15:07:02.970109Z","source":{"id":"fs-agent@host-a","integration":"fs-agent","version":"0.1.0"},"context":{"run":"local-1000-a","actor":{"id":"uid:1000","type":"user"}},"type":"filesystem.denied","data":{"count":1,"operation":"read","path":".env","reported_by":1000}}
' AS BLOB));
CREATE TABLE outbox (
        id INTEGER PRIMARY KEY, owner INTEGER NOT NULL, class INTEGER NOT NULL,
        bytes INTEGER NOT NULL, stored_at INTEGER NOT NULL, unsent INTEGER NOT NULL,
        refusals INTEGER NOT NULL, changes INTEGER NOT NULL, others INTEGER NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0, due INTEGER NOT NULL DEFAULT 0);
INSERT INTO "outbox" VALUES(2,-1372073145335634,1,629,1799075222,2,1,0,0,1,1799075223);
INSERT INTO "outbox" VALUES(3,-1372073145335634,0,317,1799075222,1,0,2,0,0,0);
INSERT INTO "outbox" VALUES(4,-6829896612856489565,1,367,1799075222,1,1,0,0,0,0);
INSERT INTO "outbox" VALUES(5,8556445246977061536,1,346,1799075222,1,1,0,0,0,0);
INSERT INTO "outbox" VALUES(6,-3132060095460604610,1,367,1799075222,1,1,0,0,0,0);
CREATE INDEX chunks_by_run ON chunks (run);
CREATE INDEX chunks_by_time ON chunks (last_at);
CREATE INDEX outbox_by_due ON outbox (due);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('chunks',6);
COMMIT;
