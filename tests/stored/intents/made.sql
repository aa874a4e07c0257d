-- The database beside this file came from this script, in format 2. Then each table's last entry was
-- removed, as if the writer had crashed once the catalog had committed its intents.
CREATE SOURCE s (v INT) FROM 'kafka://127.0.0.1:9/t' WITH (sasl.password = 'made-up-phrase');
CREATE TABLE t (n BIGINT, ts TIMESTAMP)
WITH (time = 'ts', merge = 'dedup, rollup', aggregates = 'sum(n)', round = '1h', grace = 0);
CREATE TABLE u (n BIGINT);
INSERT INTO t VALUES (5, '2024-01-01 10:10:00'), (7, '2024-01-01 10:20:00');
MAINTAIN TABLE t;
BEGIN;
INSERT INTO t VALUES (5, '2024-01-01 10:10:00'), (9, '2024-01-01 10:30:00');
INSERT INTO u VALUES (1);
COMMIT;
