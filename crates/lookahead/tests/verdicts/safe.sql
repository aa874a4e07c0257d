SELECT *, close * volume AS traded FROM prices WHERE volume > 100 ORDER BY close;
SELECT p.*, f.eps, g.eps AS slow FROM prices p ASOF LEFT JOIN filings f USING (tic) ASOF JOIN lagged g ON p.tic = g.tic;
SELECT p.*, f.eps FROM prices p ASOF LEFT JOIN amended f;
SELECT p.*, f.eps FROM prices p ASOF JOIN filings f MATCH_CONDITION (p.date - 2 > f.filed) ON p.tic = f.tic AND f.eps > 0;
SELECT p.date, f.eps - y.eps AS growth FROM prices p ASOF JOIN filings f USING (tic)
ASOF LEFT JOIN filings y ON y.tic = p.tic AND y.period = f.period - 7;
SELECT p.date, q.close FROM prices p ASOF LEFT JOIN filings f USING (tic) ASOF LEFT JOIN prices q ON q.tic = p.tic AND f.filed >= q.date;
SELECT p.date, m.before FROM prices p
ASOF JOIN (SELECT *, lag(eps) OVER (PARTITION BY tic ORDER BY period) AS before FROM monthly) m USING (tic);
SELECT ts, eps FROM trades ASOF LEFT JOIN filings USING (tic);
SELECT ts, count(eps) FROM trades r LEFT JOIN filings f ON r.tic = f.tic AND f.filed < CAST(ts AS DATE) GROUP BY ts;
SELECT ts, eps FROM trades r JOIN filings f ON r.tic = f.tic AND f.filed + INTERVAL '1 day' <= ts;
SELECT date, size FROM prices ASOF LEFT JOIN trades USING (tic);
SELECT y.ts, k.size, n.tone, f.eps FROM york y ASOF JOIN tokyo k USING (tic) ASOF JOIN news n USING (tic) ASOF JOIN filings f USING (tic);
SELECT y.ts, k.size FROM york y ASOF JOIN tokyo k ON y.tic = k.tic AND y.ts - INTERVAL '1 hour' >= k.ts;
SELECT n.at, y.size FROM news n JOIN york y ON n.tic = y.tic AND y.ts AT TIME ZONE 'America/New_York' <= n.at;
SELECT a.step, b.y FROM steps a ASOF JOIN slow b;
SELECT a.step, sum(b.y) FROM steps a JOIN slow b ON b.step BETWEEN a.step - 9 AND a.step - 3 GROUP BY ALL;
SELECT time_bucket(5, step) + 4 AS t, sum(y) FROM steps GROUP BY ALL;
SELECT filed + INTERVAL '5 days' AS t, eps FROM lagged;
SELECT tic, date, lag(close, 2) OVER w, row_number() OVER w, stddev(close) OVER (w ROWS 5 PRECEDING), lead(close, -1) OVER w
FROM prices WINDOW w AS (PARTITION BY tic ORDER BY date);
SELECT date, sum(close) OVER (ORDER BY date, tic RANGE UNBOUNDED PRECEDING), avg(close) OVER (ORDER BY date RANGE INTERVAL 3 DAY PRECEDING) FROM prices;
SELECT date, lead(close) OVER (PARTITION BY tic ORDER BY date DESC NULLS FIRST) FROM prices;
SELECT date, lag(close) OVER (PARTITION BY tic ORDER BY tic, date + 1) FROM prices;
SELECT tic, date, close - avg(close) OVER (PARTITION BY date, sector), ntile(2) OVER (PARTITION BY date ORDER BY close), lead(close) OVER (PARTITION BY date ORDER BY close)
FROM prices JOIN sectors USING (tic);
SELECT date, tic FROM sectors JOIN prices USING (tic) QUALIFY rank() OVER (PARTITION BY date ORDER BY close DESC) <= 2;
SELECT date, sector, median(close), list(tic) FROM prices LEFT JOIN sectors USING (tic) GROUP BY ALL HAVING count(*) > 0;
SELECT date, tic, sum(close) FROM prices GROUP BY date, ROLLUP (tic);
SELECT date, sum(sum(close)) OVER (ORDER BY date) FROM prices GROUP BY date;
SELECT date_trunc('month', date) + INTERVAL '1 month' AS t, tic, avg(close) FROM prices GROUP BY date_trunc('month', date), tic;
SELECT CAST(date_trunc('month', date) + INTERVAL '1 month' - INTERVAL '1 day' AS DATE) AS t, avg(close) FROM prices GROUP BY ALL;
SELECT last_day(date) AS t, tic, last(close ORDER BY date) FROM prices GROUP BY ALL;
SELECT time_bucket(INTERVAL '1 week', date) + 6 AS t, sum(volume) FROM prices GROUP BY ALL;
SELECT time_bucket(INTERVAL '30 hours', ts) + INTERVAL '30 hours' AS t, sum(size) FROM trades GROUP BY ALL;
SELECT CAST(ts AS DATE) + 1 AS t, sum(size) FROM trades GROUP BY ALL;
SELECT tic, period, min(filed) AS t, first(eps ORDER BY filed) FROM filings GROUP BY tic, period;
SELECT p.date, f.eps FROM prices p
ASOF JOIN (SELECT tic, period, min(filed) AS filed, first(eps ORDER BY filed) AS eps FROM filings GROUP BY ALL) f
ON p.tic = f.tic AND p.date >= f.filed LATEST BY f.period;
SELECT * FROM filings QUALIFY row_number() OVER (PARTITION BY tic, period ORDER BY filed) = 1;
SELECT DISTINCT ON (tic, period) * FROM filings ORDER BY tic, period, filed;
SELECT DISTINCT date, close > 50 FROM prices;
SELECT * FROM prices ORDER BY date, close DESC LIMIT 60 OFFSET 5;
SELECT p.date, f.eps FROM prices p, filings f WHERE p.tic = f.tic AND NOT p.date < f.filed;
SELECT p.date AS t, f.eps FROM filings f RIGHT JOIN prices p ON p.tic = f.tic AND f.filed BETWEEN p.date - 5 AND p.date;
SELECT p.date, f.eps FROM prices p LEFT JOIN filings f ON p.tic = f.tic WHERE f.filed <= p.date;
SELECT p.date, q.close FROM prices p LEFT JOIN prices q ON p.tic = q.tic AND q.date = p.date - INTERVAL '1 month';
SELECT date AS t, tic, close, eps FROM prices FULL JOIN (SELECT tic, filed AS date, eps FROM filings) f USING (tic, date);
SELECT greatest(p.date, f.filed) AS t, eps FROM prices p JOIN filings f USING (tic) WHERE p.date IS NOT NULL AND f.filed IS NOT NULL AND volume < 99;
SELECT p.* FROM prices p ANTI JOIN filings f ON p.tic = f.tic AND f.filed = p.date;
SELECT p.date, q.close FROM (SELECT *, lag(date) OVER (PARTITION BY tic ORDER BY date) AS before FROM prices) p LEFT JOIN prices q ON q.date = p.before;
SELECT date, (SELECT max(eps) FROM filings f WHERE f.tic = p.tic AND f.filed <= p.date) FROM prices p;
SELECT date, (SELECT eps FROM filings f WHERE f.tic = p.tic AND f.filed < p.date ORDER BY period DESC, filed DESC LIMIT 1) FROM prices p;
SELECT p.date, f.eps FROM prices p JOIN filings f ON p.tic = f.tic
WHERE f.filed = (SELECT max(filed) FROM filings g WHERE g.tic = p.tic AND g.filed <= p.date);
SELECT p.date, f.* FROM prices p LEFT JOIN LATERAL (SELECT eps FROM filings WHERE tic = p.tic AND filed <= p.date ORDER BY filed DESC LIMIT 2) f ON true;
SELECT * FROM prices p WHERE close > (SELECT avg(close) FROM prices q WHERE q.date = p.date);
SELECT * FROM prices p WHERE NOT EXISTS (SELECT 1 FROM filings f WHERE f.tic = p.tic AND f.filed <= p.date AND eps < 0);
SELECT * FROM prices p WHERE tic IN (SELECT tic FROM filings WHERE filed <= p.date AND eps > 99);
SELECT * FROM prices WHERE date IN (SELECT filed FROM filings) AND tic IN (SELECT tic FROM sectors WHERE sector = 'S0');
SELECT date, close / (SELECT avg(close) FROM prices WHERE date < DATE '2024-02-01') FROM prices WHERE date >= '2024-01-31';
SELECT date, eps FROM prices JOIN filings FOR SYSTEM_TIME AS OF DATE '2024-02-10' USING (tic) WHERE date >= DATE '2024-02-10';
SELECT tic, date, close FROM prices UNION ALL SELECT tic, filed, eps FROM filings UNION SELECT 'X', DATE '2024-02-02', 1;
SELECT tic, date FROM prices EXCEPT ALL SELECT tic, filed FROM filings;
SELECT tic, date FROM prices INTERSECT SELECT tic, filed FROM filings;
WITH m AS (FROM means) SELECT a.date, a.mean - b.mean FROM m a ASOF JOIN m b ON a.tic = b.tic AND a.date > b.date;
SELECT DATE '2024-01-15' + i AS t, eps FROM range(50) ASOF LEFT JOIN filings ON DATE '2024-01-15' + i >= filed;
PIVOT prices ON tic IN ('A', 'B') USING sum(close) GROUP BY date;
UNPIVOT prices ON close, volume;
SELECT date, unnest([close, volume]) FROM prices;
WITH RECURSIVE n AS (SELECT 1 AS i UNION ALL SELECT i + 1 FROM n WHERE i < 2) SELECT date, i FROM prices, n;
SELECT tic, date, lead(close) OVER (PARTITION BY tic ORDER BY date) / close AS label FROM prices;
SELECT p.date, f.eps AS label FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND p.date < f.filed;
SELECT p.date, m.top AS label FROM prices p LEFT JOIN (SELECT date, max(close) AS top FROM prices GROUP BY date) m ON m.date = p.date + 5;
SELECT tic, date FROM (SELECT *, avg(close) OVER () FROM prices);
SELECT date, w.* FROM prices p, LATERAL (
  SELECT count(*) FILTER (WHERE period > p.date - 9) AS n, median(eps) AS middle
  FROM moving FOR SYSTEM_TIME AS OF p.date f WHERE f.tic = p.tic AND period > p.date - 30) w;
SELECT date, (SELECT sum(eps) FROM (FROM amended FOR SYSTEM_TIME AS OF p.date - 1 WHERE tic = p.tic ORDER BY period DESC LIMIT 4)) FROM prices p;
SELECT date, w.* FROM prices p LEFT JOIN LATERAL (
  SELECT eps - lag(eps) OVER (ORDER BY period) AS change FROM filings FOR SYSTEM_TIME AS OF p.date
  WHERE tic = p.tic ORDER BY period DESC LIMIT 1) w ON true;
SELECT ts, (SELECT sum(eps) FROM filings FOR SYSTEM_TIME AS OF r.ts), (SELECT count(*) FROM lagged FOR SYSTEM_TIME AS OF r.ts) FROM trades r;
SELECT y.ts, (SELECT sum(size) FROM tokyo FOR SYSTEM_TIME AS OF y.ts), (SELECT sum(tone) FROM news FOR SYSTEM_TIME AS OF y.ts) FROM york y;
SELECT date, f.eps FROM prices p LEFT JOIN moving FOR SYSTEM_TIME AS OF p.date f ON f.tic = p.tic;
SELECT date, count(f.eps) FROM prices p LEFT JOIN amended FOR SYSTEM_TIME AS OF p.date f ON f.tic = p.tic GROUP BY date;
SELECT date, m.eps FROM prices p ASOF LEFT JOIN moving m USING (tic);
SELECT date, total FROM prices p, recent(p.tic, p.date);
SELECT date, count(eps) FROM prices p LEFT JOIN filings f ON p.tic = f.tic AND date - filed BETWEEN 0 AND 90 GROUP BY ALL;
SELECT date, eps FROM prices p JOIN lagged f ON p.tic = f.tic AND 4 < date_diff('day', filed, date);
SELECT a.ts, b.size FROM trades a JOIN trades b ON a.ts - b.ts BETWEEN INTERVAL '0 hours' AND INTERVAL '9 hours';
SELECT date, mean FROM prices LEFT JOIN (SELECT date_trunc('month', date) AS month, avg(close) AS mean FROM prices GROUP BY ALL)
ON month = date_trunc('month', date) - INTERVAL '1 month';
SELECT date, mean FROM prices JOIN (SELECT date_trunc('week', date) AS week, avg(close) AS mean FROM prices GROUP BY ALL)
ON week < date_trunc('week', date);
SELECT tic, last_day(date) AS t, close FROM prices
QUALIFY row_number() OVER (PARTITION BY tic, date_trunc('month', date) ORDER BY date DESC) = 1;
SELECT date, eps FROM prices p JOIN (SELECT *, lead(filed) OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) f ON p.tic = f.tic AND date >= filed AND date < coalesce(until, DATE '9999-12-31');
SELECT date, eps FROM prices p LEFT JOIN (SELECT *, lead(filed) OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) f ON p.tic = f.tic AND date >= filed AND (until IS NULL OR until > date);
SELECT date, eps FROM prices p JOIN (SELECT *, lead(filed, 1, DATE '9999-12-31') OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) f ON p.tic = f.tic AND date BETWEEN filed AND until - 1;
SELECT date, date - min(date) OVER (PARTITION BY tic),
  first_value(close) OVER (PARTITION BY tic ORDER BY date ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) FROM prices;
SELECT date, ewma(close, 0.1) OVER w, ewm_std(close, INTERVAL '9 days') OVER w, arg_max(date, close) OVER (w ROWS 9 PRECEDING),
  avg(close) OVER (PARTITION BY date ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING EXCLUDE CURRENT ROW)
FROM prices WINDOW w AS (PARTITION BY tic ORDER BY date);
