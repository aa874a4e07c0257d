-- The database beside this file came from this script, in format 1.
CREATE SOURCE kept (v INT) FROM 'kafka://127.0.0.1:9/t' WITH (sasl.password = 'kept-phrase');
CREATE SOURCE gone (v INT) FROM 'kafka://127.0.0.1:9/t' WITH (sasl.password = 'dropped-phrase');
DROP SOURCE gone;
CREATE TABLE t (n BIGINT, ts TIMESTAMP)
WITH (time = 'ts', merge = 'dedup, rollup', aggregates = 'sum(n)', round = '1h', grace = 0);
INSERT INTO t VALUES (5, '2024-01-01 10:10:00'), (7, '2024-01-01 10:20:00');
MAINTAIN TABLE t;
