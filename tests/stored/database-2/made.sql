-- The database beside this file came from this script, and then from the stream in test_stored.py.
CREATE FUNCTION doubled(x) AS x * 2;
CREATE TABLE ads (ts TIMESTAMP NOT NULL, country TEXT, cost DOUBLE, clicks BIGINT DEFAULT 1, old INT)
WITH (time = 'ts', merge = 'rollup', aggregates = 'sum(clicks), max(cost)', round = '6h', grace = 0);
CREATE VIEW made AS
SELECT TIMESTAMP '2024-06-01' + i * INTERVAL '1 hour' AS ts, ['de', 'us', NULL][i % 3 + 1] AS country,
  i % 7 / 4 AS cost, i AS clicks
FROM range(100);
INSERT INTO ads BY NAME FROM made WHERE clicks < 80;
ALTER TABLE ads DROP COLUMN old;
MAINTAIN TABLE ads UNTIL '2024-06-05';
ALTER TABLE ads ADD COLUMN twice BIGINT AS (doubled(clicks));
CREATE INDEX ON ads USING inverted (country);
CREATE INDEX ON ads USING range (cost);
CREATE INDEX ON ads USING bloom (twice);
CREATE INDEX ON ads USING sorted (clicks);
CREATE INDEX ON ads USING star_tree (country) WITH (aggregates = 'sum(clicks), max(cost)');
RELOAD TABLE ads;
MAINTAIN TABLE ads UNTIL '2024-06-05';
INSERT INTO ads BY NAME FROM made WHERE clicks >= 80;
INSERT INTO ads (ts) VALUES ('2024-06-01 00:30:00');
CREATE TABLE sums (t BIGINT, total BIGINT);
